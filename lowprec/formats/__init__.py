"""The public format classes. Each is a short declaration of a scheme."""

from lowprec.formats.base import Format, as_format
from lowprec.formats.fp8 import FP8
from lowprec.formats.integer import Int, Int4, Int8
from lowprec.formats.mx import MXFP4, MXFP6, MXFP8, MXINT8
from lowprec.formats.nf4 import NF4
from lowprec.formats.nvfp4 import NVFP4

__all__ = [
    "FP8",
    "MXFP4",
    "MXFP6",
    "MXFP8",
    "MXINT8",
    "NF4",
    "NVFP4",
    "Format",
    "Int",
    "Int4",
    "Int8",
    "as_format",
]
