"""A plugin that lets pydicom decode the JPEG family with imagecodecs, which we have anyway."""

from __future__ import annotations

import functools
from typing import Any

_PREFIX = "1.2.840.10008.1.2.4."
_DECODERS = {
    **dict.fromkeys(("50", "51", "57", "70"), "jpeg8_decode"),
    **dict.fromkeys(("80", "81"), "jpegls_decode"),
    **dict.fromkeys(("90", "91", "201", "202", "203"), "jpeg2k_decode"),
}


@functools.cache
def decoder_for(syntax: Any) -> Any:
    """Our own instance, so that the user's pydicom stays as it is."""
    from pydicom.pixels import get_decoder
    from pydicom.pixels.decoders.base import Decoder

    if not is_available(syntax):
        return get_decoder(syntax)
    decoder = Decoder(syntax)
    decoder.add_plugin("slabwise", (__name__, "decode_frame"))
    return decoder


def is_available(syntax: str) -> bool:
    return syntax.removeprefix(_PREFIX) in _DECODERS


def decode_frame(data: bytes, runner: Any) -> bytes:
    import imagecodecs

    name, settings = _DECODERS[runner.transfer_syntax.removeprefix(_PREFIX)], {}
    colours = runner.photometric_interpretation
    if name == "jpeg8_decode" and runner.samples_per_pixel == 3:
        # The JPEG stream may not say which colours it has. pydicom converts what DICOM says.
        space = "RGB" if colours == "RGB" else "YCbCr"
        settings = {"colorspace": space, "outcolorspace": space}
    if name == "jpeg8_decode" and b"\xff\xd9" not in data[-64:]:
        raise ValueError("the JPEG data is truncated")
    values = getattr(imagecodecs, name)(data, **settings)
    if colours in ("YBR_ICT", "YBR_RCT"):
        runner.set_option("photometric_interpretation", "RGB")
    if values.ndim == 3:
        runner.set_option("planar_configuration", int(values.shape[-1] != runner.samples_per_pixel))
    runner.set_option("bits_allocated", 8 * values.itemsize)
    return bytes(values.tobytes())
