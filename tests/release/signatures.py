"""The public API as a caller sees it. Run as a program, this prints the part that needs PyTorch."""

import inspect
import json

import heron_tune


def signature(function):
    """`required` is text and so must match exactly, because a new required parameter breaks every caller."""
    parameters = inspect.signature(function).parameters.values()
    named = [x for x in parameters if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)]
    found = {
        "required": ", ".join(sorted(x.name for x in named if x.default is x.empty)),
        "positions": {x.name: place for place, x in enumerate(named) if x.kind is not x.KEYWORD_ONLY},
        "defaults": {x.name: repr(x.default) for x in named if x.default is not x.empty},
    }
    if any(x.kind is x.VAR_KEYWORD for x in parameters):
        found["takes other keywords"] = True
    return found


def described(member):
    """A function's signature; for a class, also those of the methods that it defines."""
    if not inspect.isclass(member):
        return signature(member)
    own = [name for name in vars(member) if not name.startswith("_") and callable(getattr(member, name))]
    return signature(member) | {"methods": {name: signature(getattr(member, name)) for name in own}}


def python_api():
    found = {}
    for name in heron_tune.__all__:
        member = getattr(heron_tune, name)
        if inspect.isclass(member) and issubclass(member, Exception):
            found[name] = {"is a": [base.__name__ for base in member.__mro__[1:-2]]}
        else:
            found[name] = described(member) if callable(member) else type(member).__name__
    return found


def torch_api():
    import torch

    functions = {name: described(getattr(heron_tune.torch, name)) for name in heron_tune.torch.__all__}
    # torch.ops.heron_tune lists only the operators that were already looked up, so ask the dispatcher.
    registered = (x.partition("::") for x in torch._C._dispatch_get_all_op_names())
    names = [name for namespace, _, name in registered if namespace == "heron_tune"]
    schemas = {name: getattr(torch.ops.heron_tune, name).default._schema for name in names}
    return {
        "heron_tune.torch": functions,
        "torch.ops.heron_tune": {name: _schema(x) for name, x in schemas.items()},
    }


def _schema(schema):
    return {
        "required": ", ".join(f"{x.type} {x.name}" for x in schema.arguments if not x.has_default_value()),
        "positions": {x.name: place for place, x in enumerate(schema.arguments) if not x.kwarg_only},
        "returns": ", ".join(str(x.type) for x in schema.returns),
        "writes to its arguments": schema.is_mutable,
    }


if __name__ == "__main__":
    print(json.dumps(torch_api()))
