"""What each product has, from Intel's driver and compiler: DP4A, the DPAS width or 0, BDPAS."""

_PRODUCTS = {
    (False, 0, False): "skl icllp",
    (True, 0, False): "tgllp rkl adl-s adl-p adl-n dg1 pvc-vg mtl-h mtl-u",
    (True, 8, False): "acm-g10 acm-g11 acm-g12 arl-h",
    (True, 16, False): "pvc pvc-2tile-flat pvc-2tile-composite pvc-2tile-combined bmg-g21 bmg-g31 "
    "lnl lnl-m ptl-h ptl-u wcl nvl-s nvl-u",
    (True, 16, True): "nvl-p cri",
}
EXPECTED = {name: has for has, names in _PRODUCTS.items() for name in names.split()}


def summary(record):
    """A record in the terms of EXPECTED."""
    (width,) = record.dpas.simd_widths or (0,)
    assert record.dpas.supported is bool(width)
    return record.dp4a.supported, width, record.bdpas.supported
