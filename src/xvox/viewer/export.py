"""Write a view as one HTML file, with the finest bricks that fit a budget.

The bricks in view come first, then the coarsest brick of every other time, and then the rest,
level by level. A brick always comes after its parent, so a file never has holes.
"""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from dask.utils import format_bytes, parse_bytes

from xvox.concurrency.cancellation import map_each
from xvox.errors import warn
from xvox.multiscale.chunks import BrickKey
from xvox.render.refinement import Tree, get_view_planes
from xvox.scene.layers import Layers
from xvox.scene.panels import PanelLayout
from xvox.viewer.description import describe_view
from xvox.viewer.model import ViewModel
from xvox.viewer.packets import Item, Volume, list_shape_parts, list_volumes, make_packet
from xvox.viewer.page import make_page
from xvox.viewer.still import draw_still, to_base64

_BATCH = 16  # bricks that are read at once
_HEADER_BYTES = 256  # at most, for each item
# An empty brick counts as this much, which bounds the time that a sparse volume takes.
_MIN_BRICK_BYTES = 4096
_VIEW_SHARE = 0.7  # of the budget, so that the other times and sides get some of it
_STILL_SECONDS = 10


class _Brick(NamedTuple):
    volume: Volume
    key: BrickKey


def export_page(model: ViewModel, budget: int | str) -> bytes:
    limit, layers = _parse_budget(budget), _drop_hidden(model.layers, model.layout.layers)
    # Without those layers the default camera could differ, so keep the one in use.
    camera = model.settings.camera or model.layout.camera
    time = model.layout.time % layers.clock.time_count
    settings = model.settings.with_changes({"camera": camera, "time": time})
    layout = PanelLayout.build(layers, settings)
    description = describe_view(layout, layers, for_file=True)
    still = to_base64(draw_still(model, _STILL_SECONDS))
    by_time = [list_volumes(layout, time, whole=True) for time in _list_times(layout)]
    blanks = []
    if not layout.settings.show_image:
        # Someone who hides a head to share its activation must not send the face.
        count = len(layout.panels[0].scene.channels)
        blanks = [volume.make_blank() for volume in {v for own in by_time for v in own[:count]}]
        by_time = [own[count:] for own in by_time]
    volumes = list(dict.fromkeys(itertools.chain(*by_time)))

    def make(left_out: str, items: list[Item]) -> bytes:
        packet = make_packet({"description": description, "left_out": left_out}, items)
        return make_page(layout.volume.name, packet, still)

    parts = [pack() for layer in layout.layers.shapes for _, pack in list_shape_parts(layer)]
    parts += blanks
    # Base64 takes four bytes for three. The margin is for the text on what is left out.
    fixed = len(make(" " * 1000, parts))
    chosen = _Selection((limit - fixed) * 3 // 4)
    roots = [_Brick(volume, volume.pyramid.coarsest) for volume in by_time[0]]
    if not chosen.add(roots):
        needed = fixed + sum(len(_read(root).data) + _MIN_BRICK_BYTES for root in roots) * 4 // 3
        raise ValueError(
            f"This page needs at least {needed} bytes, and the budget is {limit}. Pass a larger "
            "budget=, or leave out points and meshes."
        )
    chosen.add(_list_in_view(layout, by_time[0]), keep_free=1 - _VIEW_SHARE)
    if chosen.add(_Brick(volume, volume.pyramid.coarsest) for volume in volumes):
        chosen.add(_list_by_level(volumes))
    if left_out := _describe_left_out(chosen.items, by_time, volumes):
        warn(
            f"The page leaves out {left_out}, to fit in {format_bytes(limit)}. For more, pass a "
            "larger budget=, or crop the arrays."
        )
    return make(left_out, [*parts, *chosen.items.values()])


def _drop_hidden(layers: Layers, styled: Layers) -> Layers:
    overlays = zip(layers.overlays, styled.overlays, strict=True)
    shapes = zip(layers.shapes, styled.shapes, strict=True)
    return replace(
        layers,
        overlays=tuple(own for own, shown in overlays if shown.fade),
        shapes=tuple(own for own, shown in shapes if shown.opacity),
    )


def _parse_budget(budget: int | str) -> int:
    try:
        return parse_bytes(budget)
    except (AttributeError, OverflowError, ValueError):
        raise ValueError(f"budget must be bytes, or text such as '50MB', not {budget!r}.") from None


def _list_times(layout: PanelLayout) -> list[int]:
    """Return all times, beginning with the one that is shown."""
    count = layout.layers.clock.time_count
    return [(layout.time + step) % count for step in range(count)]


def _read(brick: _Brick) -> Item:
    return brick.volume.read_brick(brick.key)


class _Selection:
    def __init__(self, room: int) -> None:
        self._room = self._total = room
        self.items: dict[_Brick, Item] = {}

    def add(self, bricks: Iterable[_Brick], keep_free: float = 0) -> bool:
        """Add the bricks in order, until one does not fit. Return whether all of them did."""
        missing = (brick for brick in bricks if brick not in self.items)
        while batch := list(dict.fromkeys(itertools.islice(missing, _BATCH))):
            for brick, item in zip(batch, map_each(_read, batch, _BATCH), strict=True):
                cost = max(len(item.data) + _HEADER_BYTES, _MIN_BRICK_BYTES)
                if self._room - cost < max(keep_free * self._total, 0):
                    return False
                self._room -= cost
                self.items[brick] = item
        return True


def _list_in_view(layout: PanelLayout, volumes: list[Volume]) -> Iterator[_Brick]:
    """Yield the bricks that the panels would draw, the coarsest first and then the nearest."""

    def walk(volume: Volume, tree: Tree) -> Iterator[_Brick]:
        for level in tree.walk(lambda key: True):
            depths = {key: seen.depth for key in level if (seen := tree.projected[key])}
            yield from (_Brick(volume, key) for key in sorted(depths, key=depths.__getitem__))

    walks = [
        walk(volume, Tree(volume.pyramid, scene.projection, get_view_planes(scene), None))
        for scene in (panel.scene for panel in layout.panels)
        for volume in volumes
    ]
    return _merge_by_voxel_size(walks)


def _list_by_level(volumes: list[Volume]) -> Iterator[_Brick]:
    def walk(volume: Volume) -> Iterator[_Brick]:
        for level, counts in reversed(list(enumerate(volume.pyramid.counts.tolist()))):
            numbers = itertools.product(*map(range, counts))
            yield from (_Brick(volume, BrickKey(level, *number)) for number in numbers)

    return _merge_by_voxel_size(list(map(walk, volumes)))


def _merge_by_voxel_size(walks: list[Iterator[_Brick]]) -> Iterator[_Brick]:
    def measure(brick: _Brick) -> float:
        return -math.prod(brick.volume.pyramid.grids[brick.key.level].spacing)

    return heapq.merge(*walks, key=measure)


def _describe_left_out(
    chosen: Iterable[_Brick], by_time: list[list[Volume]], volumes: list[Volume]
) -> str:
    counts = Counter((volume, key.level) for volume, key in chosen)
    present = {volume for volume, _ in counts}
    parts = []
    if absent := sum(not present.issuperset(own) for own in by_time):
        parts.append(f"{absent} of {len(by_time)} times")
    finest_whole: dict[str, int] = {}
    for volume in filter(present.__contains__, volumes):
        totals = volume.pyramid.counts.prod(axis=1).tolist()
        level = min(n for n, total in enumerate(totals) if counts[volume, n] == total)
        finest_whole[volume.source.title] = max(level, finest_whole.get(volume.source.title, 0))
    parts += [
        f"detail finer than level {level} in parts of {title[:60]!r}"
        for title, level in finest_whole.items()
        if level
    ]
    return ", and ".join(parts)
