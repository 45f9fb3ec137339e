"""Renders the self-contained page of `ocd search`: the query, its results and the categories."""

import base64

import jinja2
from PIL import Image

from ocd.inference.search import ObjectIndex, SearchResult
from ocd.outputs.images import convert_to_srgb, serialize_image
from ocd.visualization.objects import render_box_overlay

QUERY_IMAGE_SIZE = 640


def render_page(
    index: ObjectIndex,
    result: SearchResult,
    image: Image.Image,
    image_name: str,
    at: tuple[int, int],
) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("ocd.cli", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    templates.filters["webp_url"] = _encode_data_url
    image = convert_to_srgb(image, image.info.get("icc_profile"))
    overlay = render_box_overlay(image, [result.query])
    overlay.thumbnail((QUERY_IMAGE_SIZE, QUERY_IMAGE_SIZE))
    return templates.get_template("search.html.jinja").render(
        image_name=image_name,
        at=at,
        query_image=serialize_image(overlay, ".webp", quality=80),
        result=result,
        object_count=index.object_count,
        categories=index.find_categories(),
    )


def _encode_data_url(content: bytes) -> str:
    return "data:image/webp;base64," + base64.b64encode(content).decode()
