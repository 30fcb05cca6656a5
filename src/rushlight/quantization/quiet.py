"""Imports torchao, which otherwise logs warnings about GPU libraries that nothing here uses."""

import logging

_before = logging.root.manager.disable
logging.disable(max(_before, logging.WARNING))
try:
    import torchao.quantization.pt2e  # noqa: F401
finally:
    logging.disable(_before)
