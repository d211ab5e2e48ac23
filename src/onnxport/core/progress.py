"""Progress goes through `logging`: INFO says what is being done, DEBUG passes on vendor output."""

import logging

log = logging.getLogger("onnxport")
