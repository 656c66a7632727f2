"""The ``da.vox.affine`` accessor, which reads and changes an array's place in the world."""

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from xvox.geometry.affines import Floats
from xvox.geometry.units import LENGTHS, length_ratio
from xvox.model import affine_ops, vectors
from xvox.model.assemble import drop_stale_measurement, get_geometry, make_spaces_attr, with_index
from xvox.model.assign_geometry import make_affine_index
from xvox.model.frame import frame_to_frame
from xvox.model.index import VoxelToWorldIndex
from xvox.model.properties import find_geometry_fault, get_index
from xvox.model.validate import require_dataarray


class AffineAccessor:
    """The map from index labels to the world, and from there to reference spaces.

    No method resamples. Only vectors, tensors and diffusion gradients change, as they rotate with
    the world. Each method returns a new array, or changes this one with ``inplace=True``.
    """

    def __init__(self, array: xr.DataArray) -> None:
        self._array = array

    def _with_index(
        self,
        index: VoxelToWorldIndex,
        inplace: bool,
        old_to_new: Floats | None = None,
        to_world: bool = False,
    ) -> xr.DataArray:
        """``old_to_new`` maps the old world to the new one. It is None if no coordinate changes."""
        result = with_index(self._array, index)
        if old_to_new is not None and vectors.has_directions(result):
            units = get_index(self._array).frame.units, index.frame.units
            ratio = length_ratio(*map(str, units)) if set(units) <= set(LENGTHS) else 1.0
            result = vectors.transform_directions(result, old_to_new[..., :3, :3], ratio)
            result = vectors.express_in_world(result) if to_world else result
            result = drop_stale_measurement(result)
        if not inplace:
            return result
        self._array.coords.update(result.coords)
        if old_to_new is not None and vectors.find_component_dim(result) is not None:
            self._array.data = result.data
        self._array.attrs = result.attrs
        return self._array

    def _move(
        self, index: VoxelToWorldIndex, inplace: bool, to_world: bool = False
    ) -> xr.DataArray:
        """Apply an index with the same labels, so the two affines give the world's change."""
        if find_geometry_fault(self._array):
            return self._with_index(index, inplace)
        world_to_voxel = np.linalg.inv(get_index(self._array).voxel_to_world)
        return self._with_index(index, inplace, index.voxel_to_world @ world_to_voxel, to_world)

    @property
    def voxel_to_world(self) -> Floats:
        """The (4, 4) matrix from labels (k, j, i, 1) to (z, y, x, 1); with poses, one for each.

        It maps labels, not positions, so cropping, striding and flipping leave it as it is.
        """
        return get_index(self._array).voxel_to_world.copy()

    def set_voxel_to_world(
        self, voxel_to_world: ArrayLike, *, units: str | None = None, inplace: bool = False
    ) -> xr.DataArray:
        """Replace the matrix, and keep the world's unit, anatomy and spaces.

        A plain DataArray with k, j and i gets its first geometry, in ``"mm"`` by default.
        """
        return self._move(make_affine_index(self._array, voxel_to_world, units), inplace)

    @property
    def units(self) -> str | None:
        """The unit of z, y and x, such as ``"mm"``; None if unknown."""
        return get_index(self._array).frame.units

    def set_units(self, units: str | None, *, inplace: bool = False) -> xr.DataArray:
        """Correct the name of the unit, without changing any number."""
        return self._with_index(affine_ops.with_units(get_geometry(self._array), units), inplace)

    def convert_units(self, units: str, *, inplace: bool = False) -> xr.DataArray:
        """Convert the world coordinates, and any displacement vectors, to another unit.

        Examples
        --------
        >>> import xvox
        >>> xvox.phantom(8).vox.affine.convert_units("cm").vox.spacing
        {'k': 3.0, 'j': 3.0, 'i': 3.0}
        """
        return self._move(affine_ops.convert_units(get_geometry(self._array), units), inplace)

    @property
    def spaces(self) -> dict[str, Floats]:
        """The matrix from the world to each reference space, for the poses now selected."""
        return make_spaces_attr(get_geometry(self._array))

    def apply(
        self,
        affine: ArrayLike | str,
        inplace: bool = False,
        *,
        orientation: affine_ops.Orientation | None = None,
        units: str | None = None,
    ) -> xr.DataArray:
        """Move every voxel by a matrix, or make a reference space the world.

        The other spaces are updated so that each voxel keeps its place in them. Vectors,
        tensors and gradients rotate too, and are expressed along the new world's axes.

        Parameters
        ----------
        affine : (4, 4) or (pose, 4, 4) array, or the name of a space
            A matrix moves the subject within the same world. With a name, the world takes on that
            space's unit and anatomy, and the space is dropped.
        orientation, units : optional
            Describe the new world, as in `create_voxeldata`.
        """
        index = affine_ops.apply_affine(get_geometry(self._array), affine, orientation, units)
        return self._move(index, inplace, to_world=True)

    def to(self, other: xr.DataArray, via: str) -> Floats:
        """Return the matrix from this world to that of ``other``, through a space they share."""
        require_dataarray(other)
        return affine_ops.world_to_world(get_geometry(self._array), get_geometry(other), via)

    def reindex_voxels(self, *, inplace: bool = False) -> xr.DataArray:
        """Restart the labels at 0, so that ``voxel_to_world`` maps array positions."""
        return self._with_index(affine_ops.reindex_voxels(get_geometry(self._array)), inplace)

    def reindex_voxels_like(
        self, reference: xr.DataArray, *, atol: float | None = None, inplace: bool = False
    ) -> xr.DataArray:
        """Take on the labels and matrix of an array whose voxels are in the same places.

        ``atol`` is in the reference's unit; by default a thousandth of a voxel.
        """
        require_dataarray(reference)
        index = affine_ops.reindex_voxels_like(
            get_geometry(self._array), get_index(reference), atol
        )
        old_to_new = frame_to_frame(get_index(self._array).frame, get_index(reference).frame)
        return self._with_index(index, inplace, old_to_new)

    @property
    def bounding_box(self) -> xr.DataArray:
        """The lowest and highest z, y and x of the voxels' outer edges, for each pose."""
        return affine_ops.compute_bounding_box(get_index(self._array))
