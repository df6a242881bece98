"""Jinja's sandbox takes most of a template's time to decide that `message.role` is safe. Here it decides sooner."""

from typing import Any

from jinja2.runtime import LoopContext
from jinja2.utils import Namespace

_METHODS_OF_DICT = frozenset(dir(dict))
# The sandbox forbids only the private attributes of these, and `str.format` wherever that is kept.
_OPEN_TYPES = (Namespace, LoopContext)


def shorten_lookups(source: str) -> None:
    """Change the sandbox in which transformers runs this template. Every lookup gives what it gave before."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    environment = _compile_jinja_template(source).environment
    checked_lookup = type(environment).getattr

    def lookup(holder: Any, name: str) -> Any:
        kind = type(holder)
        if kind is dict and name not in _METHODS_OF_DICT:
            if name in holder:
                return holder[name]
            return environment.undefined(obj=holder, name=name)
        if kind in _OPEN_TYPES and name[0] != "_":
            value = getattr(holder, name, checked_lookup)
            if not callable(value):
                return value
        return checked_lookup(environment, holder, name)

    environment.getattr = lookup
