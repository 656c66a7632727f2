"""One picture from several passes, and from the pictures of several panels."""

from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image

from xvox.render.renderer import Picture
from xvox.viewer.panels import Panel

_GUTTER = (40, 40, 40, 255)


def averaged(pictures: Iterable[Picture]) -> Picture:
    total, count = np.zeros((), np.float32), 0
    for picture in pictures:
        total, count = total + picture, count + 1
    return np.asarray(np.rint(total / count), np.uint8)


def phases(count: int) -> list[float]:
    return [(n + 0.5) / count for n in range(count)]


def composed(panels: Sequence[Panel], pictures: Sequence[Picture]) -> Picture:
    """Each picture is stretched over its panel's box."""
    if len(panels) == 1 and pictures[0].shape[1::-1] == panels[0].box[2:]:
        return pictures[0]
    width, height = np.max([np.add(one.box[:2], one.box[2:]) for one in panels], axis=0).tolist()
    background = (*(round(255 * part) for part in panels[0].scene.background), 255)
    whole = Image.new("RGBA", (width, height), background)
    for panel, picture in zip(panels, pictures, strict=True):
        whole.paste(
            Image.fromarray(picture).resize(panel.box[2:], Image.Resampling.BILINEAR), panel.box[:2]
        )
    pixels = np.array(whole)
    if len(panels) > 1:
        pixels[:, [one.box[0] for one in panels if one.box[0]]] = _GUTTER
        pixels[[one.box[1] for one in panels if one.box[1]]] = _GUTTER
    return pixels
