"""Shows the docstrings' examples as code. Markdown would take them for quotations."""

import re

import griffe


class FenceExamples(griffe.Extension):
    def on_instance(self, *, obj, **others):
        if obj.docstring:
            text = obj.docstring.value + "\n"
            obj.docstring.value = re.sub(r"(?m)^>>> (?:.+\n)+", r"```pycon\n\g<0>```\n", text)
