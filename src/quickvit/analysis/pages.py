"""What the HTML pages share. Each is one file with no scripts, and every name in it is escaped."""

import base64
import io
from pathlib import Path
from typing import Any

from PIL import Image

from quickvit.messages import require

THUMBNAIL_SIDE = 160


def render(template: Path, **values: Any) -> str:
    """A template may extend page.html."""
    jinja = require("jinja2", "a page")
    loader = jinja.FileSystemLoader([template.parent, Path(__file__).parent])
    return jinja.Environment(loader=loader, autoescape=True).get_template(template.name).render(values)


def thumbnail_url(image: Image.Image) -> str:
    scale = THUMBNAIL_SIDE / max(image.size)
    small = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
    small.info = {}  # a page gets shared, and a photo's comments should not go with it
    small.save(jpeg := io.BytesIO(), "JPEG", quality=85)
    return data_url("jpeg", jpeg.getvalue())


def data_url(kind: str, picture: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(picture).decode()}"
