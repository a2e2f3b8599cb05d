"""The attributes that are true only of the stored values, or only of the stored grid.

Other programs act on these, so each is dropped by the first operation that would make it wrong.
Names match whatever their case, spaces and underscores.
"""

from __future__ import annotations

import numbers
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

Attrs = Mapping[str, Any]

_OF_VALUES = frozenset(
    {
        # netCDF and MINC
        *("scalefactor", "addoffset", "fillvalue", "missingvalue", "unsigned", "nodata"),
        *("validrange", "validmin", "validmax", "actualrange", "imagemin", "imagemax"),
        *("flagvalues", "flagmasks", "flagmeanings", "matlabclass"),
        # DICOM, NIfTI and MetaImage
        *("dosegridscaling", "doseunits", "rescaleslope", "rescaleintercept", "rescaletype"),
        *("sclslope", "sclinter", "calmin", "calmax", "windowcenter", "windowwidth"),
        *("elementmin", "elementmax", "photometricinterpretation", "pixelpaddingvalue"),
        *("elementtointensityfunctionslope", "elementtointensityfunctionoffset"),
        # Our readers put whatever else turns stored values into real ones under these two.
        *("calibration", "palette"),
    }
)
_SCALES = frozenset(
    {
        *("scalefactor", "addoffset", "dosegridscaling", "rescaleslope", "rescaleintercept"),
        *("photometricinterpretation", "calibration", "palette"),
        *("elementtointensityfunctionslope", "elementtointensityfunctionoffset"),
    }
)
"""Those of them without which the stored values would be misread.

NIfTI's scl_slope is not one, because ITK copies it into other formats after it has applied it.
"""
_OF_SEGMENTS = re.compile(r"segment\d+(id|name|color|labelvalue|layer|extent|tags)")
"""What 3D Slicer says of each label."""
_STATISTIC_INTENTS = range(2, 25)
"""NIfTI's codes for values that follow a distribution, such as Student's t."""
_OF_VALUES_IF_SINGLE = frozenset({"scale", "offset", "unit", "units"})
"""One of these describes the values, but a list of them describes the axes."""
_LENGTH_UNIT = "(?:[nuµμm]m|microns?|micromet(?:er|re)s?|nanomet(?:er|re)s?)"
_VOXEL_SIZES = re.compile(
    "[xyz]*(?:(?:voxel|pixel)?(?:resolution|spacing)|(?:voxel|pixel|element|physical)size)s?"
    f"[xyz]*{_LENGTH_UNIT}?|{_LENGTH_UNIT}per(?:px|pixel|voxel)|mpp[xy]?"
    "|scale|downsamplingfactors|transform|affine"
)
_OFFSETS = re.compile(
    f"(?:offset|voxeloffset|origin|translation|translate|stageposition){_LENGTH_UNIT}?"
    "|transform|affine"
)
_NUMBER = re.compile(r"-?[0-9]*\.?[0-9]+(?:e[-+]?[0-9]+)?")
_BETWEEN_NUMBERS = re.compile(rf"(?:[][(),;x\s]|{_LENGTH_UNIT})*")
_OF_AXIS_ORDER = frozenset({"axes", "axisnames", "axisorder", "unit", "units"})


def describes_values(name: Any, value: Any) -> bool:
    key = _key(name)
    if key == "intent" and isinstance(value, list) and len(value) == 4:
        return isinstance(value[0], int) and value[0] in _STATISTIC_INTENTS
    is_listed = key in _OF_VALUES or bool(_OF_SEGMENTS.match(key))
    return is_listed or (key in _OF_VALUES_IF_SINGLE and _is_single(value))


def scales(name: Any, value: Any) -> bool:
    """Whether the attribute turns stored values into other ones. A slope of 1 does not."""
    key = _key(name)
    neutral = r"-?0(\.0*)?" if key.endswith(("offset", "intercept")) else r"1(\.0*)?|MONOCHROME2"
    return key in _SCALES and not re.fullmatch(neutral, str(value).strip("[]"))


def gives_voxel_size(name: Any, value: Any) -> bool:
    return _gives(_VOXEL_SIZES, name, value)


def gives_offset(name: Any, value: Any) -> bool:
    return _gives(_OFFSETS, name, value)


def follows_axis_order(name: Any, value: Any) -> bool:
    """Whether the attribute is wrong once axes are added, dropped or reordered."""
    key = _key(name)
    names_axes = key in _OF_AXIS_ORDER and not describes_values(name, value)
    is_per_axis = gives_voxel_size(name, value) or gives_offset(name, value)
    is_single = len(list(numbers_in(value))) < 2 if isinstance(value, str) else _is_single(value)
    return names_axes or key == "orientation" or (is_per_axis and not is_single)


def numbers_in(value: Any) -> Iterator[float]:
    """The numbers in an attribute. Text counts only if it holds just numbers and units.

    >>> list(numbers_in({"z": [40], "yx": "4 x 4 nm", "note": "since 2020"}))
    [40, 4.0, 4.0]
    """
    if isinstance(value, int | float):
        yield value
    elif isinstance(value, str) and _BETWEEN_NUMBERS.fullmatch(_NUMBER.sub("", value)):
        yield from map(float, _NUMBER.findall(value))
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from numbers_in(item)


def without(attrs: Attrs, *kinds: Callable[[Any, Any], bool]) -> Attrs:
    """The attributes that are of none of these kinds.

    >>> without({"scale_factor": 0.1, "voxel_size": [4, 4], "note": "a"}, describes_values)
    {'voxel_size': [4, 4], 'note': 'a'}
    """
    return {name: value for name, value in attrs.items() if not any(f(name, value) for f in kinds)}


def _key(name: Any) -> str:
    return str(name).lower().replace("_", "").replace(" ", "")


def _is_single(value: Any) -> bool:
    return isinstance(value, str | numbers.Number) or getattr(value, "ndim", None) == 0


def _gives(names: re.Pattern[str], name: Any, value: Any) -> bool:
    """Text such as {"origin": "Oslo"} gives no place."""
    if not names.fullmatch(_key(name)) or describes_values(name, value):
        return False
    is_numeric = isinstance(value, numbers.Real | list | tuple | Mapping | np.ndarray)
    return is_numeric or bool(list(numbers_in(value)))
