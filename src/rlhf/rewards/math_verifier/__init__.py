"""The answer checker behind `reward=math`. It imports no torch, so that its worker process starts quickly."""
