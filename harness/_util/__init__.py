"""Small tools that know nothing of ranks: wording, patching, and finding the user's line."""

import os

PACKAGE_ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
