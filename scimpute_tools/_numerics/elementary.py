"""The exponential and the logarithm of a float32, for kernels. Unlike the C library's, they vectorise.

Numba's cache does not notice an edit to a callee in another file, so delete the caches after changing these.
"""

import numpy as np

from .._jit import kernel

_LOG_2, _ROOT_HALF_BITS = np.float32(np.log(2)), np.float32(np.sqrt(0.5)).view(np.int32)


@kernel
def exp(x: np.float32) -> np.float32:
    """For x between -80 and 80. exp(x) = 2**k × exp(r), with Taylor's series for the small remainder r."""
    k = np.rint(x / _LOG_2)
    r = x - k * _LOG_2
    tail = np.float32(1 / 6) + r * (np.float32(1 / 24) + r * (np.float32(1 / 120) + r * np.float32(1 / 720)))
    series = np.float32(1) + r * (np.float32(1) + r * (np.float32(1 / 2) + r * tail))
    return series * np.int32((np.int32(k) + 127) << 23).view(np.float32)


@kernel
def log(x: np.float32) -> np.float32:
    """For finite x above 1e-37. log(x) = k log(2) + log(m), with the series of artanh for the mantissa m near one."""
    bits = np.float32(x).view(np.int32)
    k = np.int32(np.int32(bits - _ROOT_HALF_BITS) >> 23)
    m = np.int32(bits - (k << 23)).view(np.float32)
    z = (m - np.float32(1)) / (m + np.float32(1))
    tail = np.float32(2 / 3) + z * z * (np.float32(2 / 5) + z * z * np.float32(2 / 7))
    return np.float32(k) * _LOG_2 + z * (np.float32(2) + z * z * tail)
