"""The Hydra config groups. A package, so that Hydra finds them in a wheel."""
