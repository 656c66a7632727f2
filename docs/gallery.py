"""Draw the pictures of gallery.md from the examples on that page. ``nox -s gallery`` runs it.

Each example ends with a view or an image, and is followed by the picture that it makes.
"""

import ast
import re
from pathlib import Path

from PIL import Image

DOCS = Path(__file__).parent
EXAMPLE = re.compile(r"```python\n(.*?)```\s*(?:!\[[^\]]*\]\(([^)]*)\))?", re.DOTALL)


def pictures(samples=8):
    """Each picture's path within the manual, and its image."""
    names = {}
    for code, path in EXAMPLE.findall((DOCS / "gallery.md").read_text("utf-8")):
        *statements, last = map(ast.unparse, ast.parse(code).body)
        exec("\n".join(statements), names)
        if path:
            yield path, still(eval(last, names), samples)
        else:
            exec(last, names)


def still(shown, samples):
    if isinstance(shown, Image.Image):
        return shown.convert("RGB")
    with shown as view:
        return Image.fromarray(view.snapshot(samples)).convert("RGB")


if __name__ == "__main__":
    for path, picture in pictures():
        picture.save(DOCS / path, quality=85, method=6)
        print(DOCS / path)
