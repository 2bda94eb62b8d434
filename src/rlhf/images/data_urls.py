"""Writes an image as a data URL, for a server or an agent."""

import base64
import io
from functools import lru_cache

import PIL.Image
from PIL import ExifTags

from rlhf.images.image import Image


@lru_cache(maxsize=8)  # a group's responses are sent one after another
def data_url(image: Image) -> str:
    """Returns the picture that the model is shown. A file is sent as it is only if every reader sees that in it."""
    stored = PIL.Image.open(io.BytesIO(data := image.read()))
    kind, is_upright = str(stored.format).lower(), stored.getexif().get(ExifTags.Base.Orientation, 1) == 1
    if not (kind in ("png", "jpeg") and stored.mode == "RGB" and is_upright) or stored.has_transparency_data:
        image.open().save(buffer := io.BytesIO(), "PNG", compress_level=1)
        kind, data = "png", buffer.getvalue()
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
