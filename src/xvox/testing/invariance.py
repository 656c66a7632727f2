"""Search for an input, and for another way to store it, that change a function's result."""

import contextlib
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import xarray as xr

from xvox.errors import require_extra
from xvox.geometry.affines import VOXEL_DIMS
from xvox.model.comparison import join_and
from xvox.model.frame import frame_to_frame
from xvox.model.properties import get_index
from xvox.model.validate import require_dataarray
from xvox.testing.calling import Inputs, call_with_arrays, call_with_files
from xvox.testing.results import Pair, Pairing, is_image, list_parts
from xvox.testing.rounding import Change, Rerun, find_real_difference
from xvox.testing.storage import Storage
from xvox.testing.values import Compare, check_compare

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

_Input: TypeAlias = "xr.DataArray | SearchStrategy[Any]"

_STORAGE_PARTS = [field.name for field in fields(Storage)]
# A file keeps no index labels or chunks, and most tools take its unit to be mm.
_FIXED_IN_FILES = dict.fromkeys(["labels", "units", "chunks"])
# Hypothesis starts with no change at all, which proves nothing. Inputs take these in turn instead.
_FIRST_CHANGES = [{"order": "jik", "flips": "i"}, {"order": "ikj", "flips": "kj"}]
_EXIT_STATUSES = (0, 1, 2, 127, "", b"")  # the usual ones, and a command's empty output
_SHRINKING_SECONDS = 5  # of the time spent in the function under test


def check_storage_invariance(
    func: Callable[..., object],
    arrays: "_Input | Sequence[_Input] | Mapping[str, _Input] | None" = None,
    *,
    compare: Compare = "values",
    files: str | None = None,
    rtol: float = 1e-5,
    atol: float = 0.0,
    max_examples: int = 50,
    seed: int | None = None,
    **storage: Any,
) -> None:
    """Assert that the result of ``func`` does not depend on how its inputs are stored.

    A failure names the smallest input and the least change of storage that were found.

    Parameters
    ----------
    func : callable
        It takes VoxelData arrays. It may return images, which are compared in the world; other
        arrays, tables, numbers or text; or tuples, lists, dicts and dataclasses of these.
    arrays : VoxelData array or strategy, or a tuple or dict of these, optional
        The arguments of ``func``, each of which is stored in its own way. A strategy may also
        generate the whole tuple or dict. The default is one volume of 2 to 5 voxels a side, in RAS
        and mm, on any grid. With ``files`` or ``compare="labels"``, it is
        ``strategies.blob_arrays()``.
    compare : {"values", "labels"}
        With "labels", images of whole numbers may number their objects in any way, but 0 stays 0.
    files : str, optional
        An ending such as ".nii.gz". ``func`` then gets the path of each input, and may return the
        paths of images that it has written into the same folder.
    rtol, atol : float
        A float may differ by ``atol`` plus ``rtol`` times its size, or by the rounding noise that
        ``func`` is measured to have. Whole numbers may differ by ``atol``.
    max_examples, seed : int
        The number of cases to try, and the random seed, which hypothesis chooses by default.
    **storage
        The arguments of ``strategies.restorages``. ``units=None`` keeps the input's unit.

    Examples
    --------
    >>> check_storage_invariance(lambda da: da.sum(), max_examples=5)
    >>> from scipy import ndimage
    >>> def segment(da):
    ...     return da.copy(data=ndimage.label(da > 30)[0])
    >>> check_storage_invariance(segment, compare="labels", max_examples=5)
    """
    __tracebackhide__ = True
    with require_extra("testing", "This part of xvox.testing"):
        from hypothesis import Phase, errors, find, settings
    from xvox.testing.strategies import SMALL_VOLUMES, blob_arrays, resolve

    check_compare(compare)
    if unknown := storage.keys() - _STORAGE_PARTS:
        raise TypeError(
            f"There is no option {min(unknown)!r}. Those of the storage are {_STORAGE_PARTS}."
        )
    if files is None:
        call = partial(call_with_arrays, func, compare=compare)
    elif isinstance(files, str) and files.startswith("."):
        call, storage = partial(call_with_files, func, ending=files), _FIXED_IN_FILES | storage
    else:
        raise ValueError(f"files takes a file ending, such as '.nii.gz', not {files!r}.")
    default = blob_arrays() if files or compare == "labels" else SMALL_VOLUMES
    cases = _generate_cases(default if arrays is None else resolve(arrays, default), storage)
    search = _Search(getattr(func, "__name__", "the function"), call, Pairing(rtol, atol, compare))

    phases = {Phase.generate} | ({Phase.shrink} & set(settings().phases))
    chosen = settings(max_examples=max_examples, deadline=None, database=None, phases=phases)
    source = None if seed is None else random.Random(seed)
    # A function that fails only sometimes is still wrong, so a flaky failure is raised below too.
    with contextlib.suppress(errors.NoSuchExample, errors.FlakyFailure):
        find(cases, search.fails, settings=chosen, random=source)
    if search.failures:
        raise search.simplify_failure(fixed=list(storage))
    if compare == "labels" and not search.has_seen_objects:
        raise ValueError(
            f"{search.name} returned no image with objects in it, so nothing was compared. "
            "Return the segmentation, and choose inputs that suit it with arrays=."
        )
    if files and not search.has_seen_output:
        raise ValueError(
            f"{search.name} always returned no text or a value like an exit status, so nothing "
            "was compared. Return the path of its output, or a count as a float."
        )
    if not search.has_seen_values:
        raise ValueError(
            f"The result of {search.name} was always empty, so nothing was compared. Choose inputs "
            "that suit it with arrays=."
        )


class _Case:
    """Hides its contents, or hypothesis would spend time on printing them for an unused report."""

    def __init__(self, inputs: Inputs, storages: Mapping[int | str, Storage]) -> None:
        self.inputs, self.storages = inputs, dict(storages)

    def restore(self) -> Inputs:
        return {key: self.storages[key].apply(array) for key, array in self.inputs.items()}

    def with_storage(self, key: int | str, storage: Storage) -> "_Case":
        return _Case(self.inputs, self.storages | {key: storage})

    def describe_change(self) -> str:
        changes = [
            f"its {self._name(key)} is stored with {storage}"
            for key, storage in self.storages.items()
            if storage.is_change
        ]
        return join_and(changes or ["it is called again with the same storage"])

    def describe_inputs(self) -> str:
        return "\n".join(
            f"The {self._name(key)} was {_describe(array)}" for key, array in self.inputs.items()
        )

    def _name(self, key: int | str) -> str:
        if len(self.inputs) == 1:
            return "input"
        return f"input {key!r}" if isinstance(key, str) else f"input {key + 1}"


def _generate_cases(
    arrays: "SearchStrategy[Any]", parts: Mapping[str, Any]
) -> "SearchStrategy[_Case]":
    from hypothesis import strategies as st

    from xvox.testing.strategies import resolve, storages

    @st.composite
    def cases(draw: st.DrawFn) -> _Case:
        given = draw(arrays)
        if not isinstance(given, Mapping):
            given = dict(enumerate(given if isinstance(given, tuple | list) else [given]))
        if not given:
            raise ValueError("arrays is empty. Give an array or a strategy for each argument.")
        inputs = {key: draw(resolve(value, st.nothing())) for key, value in given.items()}
        for array in inputs.values():
            require_dataarray(array)
        drawn = {key: draw(storages(array, **parts)) for key, array in inputs.items()}
        if not any(storage.is_change for storage in drawn.values()):
            for n, key in enumerate(drawn):
                first: dict[str, Any] = _FIRST_CHANGES[n % len(_FIRST_CHANGES)]
                drawn[key] = replace(drawn[key], **{p: first[p] for p in first if p not in parts})
        return _Case(inputs, drawn)

    return cases()


@dataclass(frozen=True)
class _Failure:
    case: _Case
    error: Exception


class _Search:
    """Runs the cases, and remembers those that fail."""

    def __init__(self, name: str, call: Callable[[Inputs], Any], pairing: Pairing) -> None:
        self.name, self._call, self._pairing = name, call, pairing
        self.failures: list[_Failure] = []  # the first one, and the smallest
        self.has_seen_objects = self.has_seen_output = self.has_seen_values = False
        self._seconds = 0.0
        self._real_errors: dict[str, float] = {}  # by path, those that were found not to be noise
        self._last_original: tuple[Inputs, Any] | None = None

    def fails(self, case: _Case) -> bool:
        if not self.failures:
            self._seconds = 0.0
        elif self._seconds > _SHRINKING_SECONDS:
            return False
        # Measuring the noise takes many calls, so it is left out while hypothesis shrinks.
        failure = self._find_failure(case, measure_noise=not self.failures)
        if failure is not None:
            self.failures[1:] = [failure]
        return failure is not None

    def simplify_failure(self, fixed: list[str]) -> Exception:
        """Return the error of the smallest real failure, with each needless change undone."""
        first, smallest = self.failures[0], self.failures[-1]
        simplest = self._undo_changes(smallest, fixed, measure_noise=False)
        confirmed = simplest if simplest is first else self._find_failure(simplest.case)
        # Shrinking may have ended on mere noise. Then start again from the first failure.
        return (confirmed or self._undo_changes(first, fixed, measure_noise=True)).error

    def _undo_changes(self, failure: _Failure, fixed: list[str], measure_noise: bool) -> _Failure:
        for key, storage in failure.case.storages.items():
            for simplify in storage.list_simplifications(fixed):
                case = failure.case.with_storage(key, simplify(failure.case.storages[key]))
                failure = self._find_failure(case, measure_noise=measure_noise) or failure
        return failure

    def _run(self, inputs: Inputs) -> Any:
        start = time.perf_counter()
        try:
            return self._call(inputs)
        finally:
            self._seconds += time.perf_counter() - start

    def _run_original(self, inputs: Inputs) -> Any:
        """Reuse the last result while only the storage changes, since a command may be slow."""
        if self._last_original is None or self._last_original[0] is not inputs:
            self._last_original = inputs, self._run(inputs)
        return self._last_original[1]

    def _find_failure(self, case: _Case, *, measure_noise: bool = True) -> _Failure | None:
        restored = case.restore()
        try:
            expected = self._run_original(case.inputs)
        except Exception as error:
            error.add_note(
                f"{self.name} raised this before the storage was changed.\n"
                f"{case.describe_inputs()}\nChoose inputs with arrays=."
            )
            return _Failure(case, error)
        parts = list(list_parts(expected))
        if parts and all(part is None for part in parts):
            advice = "so nothing can be compared. Return its result, or the path of its output."
            return _Failure(case, TypeError(f"{self.name} returned None, {advice}"))
        self.has_seen_objects |= any(is_image(part) and _varies(part.values) for part in parts)
        values = [part for part in parts if part is not None and part.size]
        self.has_seen_values |= bool(values)
        self.has_seen_output |= not all(map(_is_exit_status, values))
        try:
            actual, cause = self._run(restored), None
        except Exception as error:
            fault, cause = f"It raises {error!r}.", error
        else:
            fault = self._find_fault(case, restored, actual, expected, measure_noise)
        if not fault:
            return None
        failure = AssertionError(
            f"The result of {self.name} changes when {case.describe_change()}.\n{fault}\n"
            f"{case.describe_inputs()}"
        )
        failure.__cause__ = cause
        return _Failure(case, failure)

    def _find_fault(
        self, case: _Case, restored: Inputs, actual: Any, expected: Any, measure_noise: bool
    ) -> str:
        to_original = [
            frame_to_frame(get_index(restored[key]).frame, get_index(array).frame)
            for key, array in case.inputs.items()
        ]
        pairing = replace(self._pairing, to_original=to_original)

        def rerun(change: Change) -> dict[str, Pair]:
            changed = _Case({key: change(da) for key, da in case.inputs.items()}, case.storages)
            pairs = pairing.pair(self._run(changed.restore()), self._run(changed.inputs))
            return {pair.path: pair for pair in pairs}

        try:
            pairs = [pair for pair in pairing.pair(actual, expected) if pair.find_wrong().any()]
            if not pairs:
                return ""
            real = next(filter(self._is_surely_real, pairs), None)
            real = real or (self._measure(pairs, rerun) if measure_noise else pairs[0])
        except AssertionError as error:
            return str(error)
        return "" if real is None else real.explain()

    def _measure(self, pairs: list[Pair], rerun: Rerun) -> Pair | None:
        real = find_real_difference(pairs, rerun)
        if real is not None and real.is_float:
            self._real_errors[real.path] = real.measure_error()
        return real

    def _is_surely_real(self, pair: Pair) -> bool:
        """A difference about as large as a real one in the same place need not be measured."""
        known = self._real_errors.get(pair.path)
        return pair.is_float and known is not None and pair.measure_error() >= known / 10


def _varies(values: np.ndarray[Any, Any]) -> bool:
    return bool((values != values.flat[0]).any())


def _is_exit_status(result: Any) -> bool:
    is_plain = isinstance(result, np.ndarray) and result.dtype.kind in "biSU"
    return is_plain and not result.ndim and result.item() in _EXIT_STATUSES


def _describe(array: xr.DataArray) -> str:
    index = get_index(array)
    labels = (np.array2string(index.labels[dim].values, threshold=8) for dim in VOXEL_DIMS)
    matrix = np.array2string(index.voxel_to_world, precision=6)
    return (
        f"{array.dtype} of sizes {dict(array.sizes)}, with the labels {', '.join(labels)}, the "
        f"orientation {array.vox.orientation}, and this voxel_to_world, in "
        f"{index.frame.units or 'no known unit'}:\n{matrix}"
    )
