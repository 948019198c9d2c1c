"""get.py LIBRARY URL: prints the response's body, then its status."""

import importlib
import os
import sys

# Earlier versions do not verify certificates strictly.
assert sys.version_info >= (3, 13)

library, url = sys.argv[1:]
headers = {"Authorization": f"Bearer {os.environ['API_KEY']}"}
response = importlib.import_module(library).get(url, headers=headers, timeout=None)
print(response.text, response.status_code, sep="\n")
