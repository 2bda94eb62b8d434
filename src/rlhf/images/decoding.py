"""Decodes an image's bytes to the upright RGB picture that a model is shown."""

import io
import warnings

import PIL.Image
from PIL import ImageOps

from rlhf.errors import UserError, first_line

# Pillow reads many more, some of them by starting other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")


def decode(data: bytes, name: str, max_pixels: int | None = None) -> PIL.Image.Image:
    """Returns the picture, turned by its EXIF tag and with white behind whatever is transparent.

    `name` is what errors call the image. One with more than `max_pixels` is refused before its pixels are read.
    """
    try:
        with warnings.catch_warnings(action="ignore", category=PIL.Image.DecompressionBombWarning):
            stored = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
        if max_pixels is not None and stored.width * stored.height > max_pixels:
            raise UserError(
                f"its image is too large ({name} has {stored.width} x {stored.height} pixels, and the limit is "
                f"{max_pixels}). Scale it down, or raise data.max_image_pixels."
            )
        return _as_rgb(ImageOps.exif_transpose(stored))
    except UserError:
        raise
    except PIL.Image.DecompressionBombError as error:
        raise UserError(f"its image is too large ({name}: {first_line(error)}). Scale it down.") from error
    except PIL.UnidentifiedImageError as error:
        raise UserError(
            f"its image is damaged or of an unknown format ({name}). Give one of {', '.join(_FORMATS)}."
        ) from error
    except Exception as error:  # Pillow's decoders share no base class
        raise UserError(f"its image is damaged ({name}: {first_line(error)}). Copy it again.") from error


def _as_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    if picture.mode.startswith("I"):  # Pillow would clip 16 bits of grey to white
        picture = picture.convert("I").point(lambda value: value / 256)
    if picture.has_transparency_data:
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")
