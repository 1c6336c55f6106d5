"""Import the libraries that take ten seconds to load, so that forked ranks inherit them."""

import gc

import pytest  # noqa: F401
from transformers import AutoTokenizer  # noqa: F401

from megatron_fp4.compat.megatron_import import import_megatron

import_megatron()
gc.freeze()  # Otherwise a rank's garbage collector would touch, and so copy, all these pages.
