"""Render self-contained HTML pages, and write those of `subcat search` and `subcat plan`.

A page embeds its images, runs no script and loads no other resource. Its generator tag names its
kind, so that a page replaces only a page of the same kind.
"""

import base64
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from numpy.typing import NDArray

from subcat_torch.report.text import escape_unprintable, format_percent, format_quantity
from subcat_torch.utils.files import check_replaceable, write_atomically

type ThumbnailLoader = Callable[[Sequence[int]], Iterable[NDArray[np.uint8]]]

REPORT_KIND, CONTACT_SHEET_KIND, PLAN_KIND = "report", "contact sheet", "plan"
HEADER_BYTES = 300  # the generator tag lies within these
MAX_MATRIX_SIZE = 60  # rows of a matrix that is drawn cell by cell
# Textures compress poorly, so a page with more thumbnails gets smaller ones.
MAX_FULL_SIZE_THUMBNAILS = 400
REDUCED_THUMBNAIL_SIDE = 88
ENCODER_OPTIONS = {
    "jpeg": (cv2.IMWRITE_JPEG_QUALITY, 72, cv2.IMWRITE_JPEG_OPTIMIZE, 1),
    "png": (cv2.IMWRITE_PNG_COMPRESSION, 6),
}


def write_page(
    path: Path,
    template_name: str,
    variables: Mapping[str, Any],
    load_thumbnails: ThumbnailLoader | None = None,
    kind: str = REPORT_KIND,
) -> None:
    """Render a page and write it atomically.

    Args:
        path: The output file.
        template_name: The template of the page's body.
        variables: The template's variables, which include `title`.
        load_thumbnails: Maps image indices to RGB images. It is called once, with the images that
            the body displays.
        kind: The kind of page.

    Raises:
        InputError: If `path` exists and is not a page of that kind.
    """
    environment = _create_environment()
    displayed_images: set[int] = set()  # the thumbnail macro adds to it
    template = environment.get_template(template_name)
    body = template.render(variables, displayed_images=displayed_images)
    image_indices = sorted(displayed_images)
    page = environment.get_template("page.html").render(
        title=variables["title"],
        generator=_get_generator_name(kind),
        body=Markup(body),
        thumbnail_uris=_encode_thumbnails(image_indices, load_thumbnails)
        if load_thumbnails
        else {},
    )
    check_replaceable(path, kind, partial(is_page, kind=kind))
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(page.encode())


def is_page(path: Path, kind: str = REPORT_KIND) -> bool:
    """Return whether the existing file `path` is a page of that kind, or is empty."""
    with path.open("rb") as file:
        header = file.read(HEADER_BYTES)
    tag = f'<meta name="generator" content="{_get_generator_name(kind)}">'
    return not header or tag.encode() in header


def encode_data_uri(image: NDArray, image_format: Literal["jpeg", "png"]) -> str:
    """Return a `data:` URI of an RGB image of shape (H, W, 3)."""
    bgr = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    encoded = cv2.imencode(f".{image_format}", bgr, ENCODER_OPTIONS[image_format])[1]
    return f"data:image/{image_format};base64,{base64.b64encode(encoded.tobytes()).decode()}"


class SearchHit(NamedTuple):
    """One image on a contact sheet.

    Attributes:
        path: The image file.
        score: Its score, or None for the query image.
        attributes: Tuples of a name, its probability, and whether the query contains it.
        thumbnail: A square RGB image.
    """

    path: Path
    score: float | None
    attributes: Sequence[tuple[str, float, bool]]
    thumbnail: NDArray[np.uint8]


def write_contact_sheet(
    path: Path,
    title: str,
    hits: Sequence[SearchHit],
    directory: Path,
    image_count: int,
    score_description: str,
) -> None:
    """Write the results of a search as a grid of thumbnails.

    Args:
        path: The output file.
        title: A description of the query.
        hits: The query image, if any, and then the results in order.
        directory: The directory that was searched.
        image_count: Number of images that were searched.
        score_description: A noun phrase that completes "The score is".
    """
    variables = {
        "title": title,
        "hits": hits,
        "paths": [hit.path for hit in hits],
        "directory": directory,
        "image_count": image_count,
        "score_description": score_description,
    }

    def get_thumbnails(indices: Sequence[int]) -> list[NDArray[np.uint8]]:
        return [hits[index].thumbnail for index in indices]

    write_page(path, "contact_sheet.html", variables, get_thumbnails, CONTACT_SHEET_KIND)


def is_contact_sheet(path: Path) -> bool:
    """Return whether the existing file `path` is a contact sheet, or is empty."""
    return is_page(path, CONTACT_SHEET_KIND)


def write_plan_report(
    path: Path,
    *,
    headline: str,
    attributes: Sequence[str],
    budget: int,
    annotated_count: int,
    pending_count: int,
    fold_count: int,
    joint_probabilities: NDArray[np.float64],
    occurrence_counts: NDArray[np.int64],
    recalls: Sequence[tuple[NDArray[np.float64], NDArray[np.int64], float]],
    notes: Sequence[str],
) -> None:
    """Write the evaluation of an annotation plan, after Fig. 3 of Cimpoi et al. (2014).

    Args:
        path: The output file.
        headline: The recall in one sentence.
        attributes: The A attribute names.
        budget: Number of questions per image.
        annotated_count: Number of fully annotated images.
        pending_count: Number of images to annotate.
        fold_count: Number of cross-validation folds.
        joint_probabilities: (A, A) fraction of the annotated images with both attributes.
        occurrence_counts: (A,) occurrences in the tested images, other than as the key attribute.
        recalls: Results for the key attribute alone and, if tested, with the model. Empty if
            recall is undefined. Each has the recall for 0 to A - 1 questions, the (A,) occurrences
            retrieved within `budget`, and the fraction of images whose attributes all are.
        notes: Sentences that qualify the result.
    """
    variables = {
        "title": "Annotation plan",
        "headline": headline,
        "notes": notes,
        "attributes": attributes,
        "budget": budget,
        "annotated_count": annotated_count,
        "pending_count": pending_count,
        "fold_count": fold_count,
        "recalls": recalls,
        "occurrence_counts": occurrence_counts,
        "attribute_order": (-occurrence_counts).argsort(kind="stable").tolist(),
        "joint_probabilities": joint_probabilities,
        "max_joint_probability": np.triu(joint_probabilities, 1).max(),
        "max_matrix_size": MAX_MATRIX_SIZE,
    }
    write_page(path, "plan.html", variables, kind=PLAN_KIND)


def is_plan_report(path: Path) -> bool:
    """Return whether the existing file `path` is a plan's page, or is empty."""
    return is_page(path, PLAN_KIND)


def _get_generator_name(kind: str) -> str:
    return "subcat-torch" if kind == REPORT_KIND else f"subcat-torch {kind}"


def _encode_thumbnails(indices: Sequence[int], load_thumbnails: ThumbnailLoader) -> dict[int, str]:
    uris, side = {}, REDUCED_THUMBNAIL_SIDE
    for index, thumbnail in zip(indices, load_thumbnails(indices), strict=True):
        image: NDArray = thumbnail
        if len(indices) > MAX_FULL_SIZE_THUMBNAILS and len(image) > side:
            image = cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA)
        uris[index] = encode_data_uri(image, "jpeg")
    return uris


def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("subcat_torch.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_escape_value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        format_percent=format_percent, format_quantity=format_quantity, format_number="{:,}".format
    )
    return environment


def _escape_value(value: object) -> object:
    return value if isinstance(value, Markup) else escape_unprintable(str(value))
