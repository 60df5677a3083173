"""On a build's PYTHONPATH, it shows that build the stack's packages, behind its own."""

import os
import site

for folder in os.environ["ZEROMATRIX_SITES"].split(os.pathsep):
    site.addsitedir(folder)
