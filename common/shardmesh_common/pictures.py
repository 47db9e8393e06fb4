"""From a picture's file to what a person would see. Routers check with the code that ranks run."""

import contextlib
import io
import warnings

from PIL import Image, ImageOps, UnidentifiedImageError

MAX_PIXELS = 2**26  # above a phone's 50 million
MAX_SIDE_RATIO = 200
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_KINDS = "JPEG, PNG, WebP, GIF, BMP or TIFF"

warnings.filterwarnings("ignore", module=r"PIL\.")  # of a client's odd metadata, or sheer size


class BadPicture(Exception):
    """The message says what is wrong with it, and what to do."""


def decode_picture(data: bytes) -> Image.Image:
    """Upright, in sRGB, and on white where it is transparent. Of many frames, the first."""
    try:
        picture = Image.open(io.BytesIO(data), formats=_FORMATS)
        _check_size(*picture.size)
        picture.load()
        with contextlib.suppress(Exception):  # viewers ignore broken EXIF data too
            ImageOps.exif_transpose(picture, in_place=True)
        return _in_rgb(picture)
    except BadPicture:
        raise
    except Image.DecompressionBombError:
        raise BadPicture(f"It has over {MAX_PIXELS} pixels. Scale it down.") from None
    except UnidentifiedImageError:
        raise BadPicture(f"It is not a {_KINDS} file. Convert it to one.") from None
    except Exception:  # each format's reader has errors of its own
        raise BadPicture("The file is damaged or cut short. Send it again.") from None


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadPicture(f"It has {width} by {height} pixels, over {MAX_PIXELS}. Scale it down.")
    if max(width, height) > MAX_SIDE_RATIO * min(width, height):
        raise BadPicture(
            f"At {width} by {height} pixels, one side is over {MAX_SIDE_RATIO} times the other. "
            "Crop or pad it."
        )


def _in_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):  # 16 bits of grey, which a plain conversion would clip
        picture = picture.convert("I").point(lambda value: value / 257).convert("L")
    profile = picture.info.get("icc_profile")
    if picture.has_transparency_data:
        picture, layer = Image.new("RGB", picture.size, "white"), picture.convert("RGBA")
        picture.paste(layer, mask=layer)
    if profile and picture.mode in ("RGB", "CMYK"):
        with contextlib.suppress(Exception):  # a broken profile, or a Pillow without littlecms
            from PIL import ImageCms

            given, srgb = (
                ImageCms.ImageCmsProfile(io.BytesIO(profile)),
                ImageCms.createProfile("sRGB"),
            )
            picture = ImageCms.profileToProfile(picture, given, srgb, outputMode="RGB") or picture
    return picture if picture.mode == "RGB" else picture.convert("RGB")
