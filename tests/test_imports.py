"""Imports run down the layers, and never up. An import that is only for type checking counts too."""

import ast
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parent.parent

# Each layer may import those below it. A module belongs to the longest name that it starts with.
LAYERS = [
    ["deployments.cli"],
    ["deployments.app", "deployments.client"],
    ["deployments.ingress.deployment"],
    ["deployments.ingress.handle_calls"],
    ["deployments.ingress.service"],
    ["deployments.ingress.http"],
    ["deployments.ingress.status", "deployments.ingress.replay"],
    ["deployments.ingress.responses", "deployments.ingress.batches"],
    ["deployments.ingress.pipeline"],
    ["deployments.ingress.catalog"],
    ["deployments.ingress.streams", "deployments.ingress.runtime"],
    ["deployments"],  # the other processes, and what they share with the ingress
    ["gateway"],
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names}


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def imported_by(path, modules):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in modules else node.module


@cache
def imports():
    """Map each module of the source to all that it imports."""
    paths = {module_name(path): path for top in ("deployments", "gateway") for path in (ROOT / top).rglob("*.py")}
    return {module: set(imported_by(path, paths)) for module, path in paths.items()}


def layer_of(module):
    return max((name for name in LEVELS if f"{module}.".startswith(f"{name}.")), key=len, default=None)


def test_every_layer_exists():
    assert LEVELS.keys() <= imports().keys()


def test_no_import_runs_up_or_across():
    wrong = []
    for module, targets in imports().items():
        own = layer_of(module)
        for target in targets:
            theirs = layer_of(target)
            if theirs and theirs != own and LEVELS[theirs] <= LEVELS[own]:
                wrong.append(f"{module} imports {target}")
    assert wrong == []


def test_no_modules_of_the_ingress_import_each_other():
    ingress = {module: targets for module, targets in imports().items() if module.startswith("deployments.ingress.")}
    order = list(TopologicalSorter(ingress).static_order())  # which raises for a cycle, and names it
    assert order[-1] == "deployments.ingress.deployment"


def test_the_gateway_package_imports_no_ray():
    users = [module for module, targets in imports().items() if any(name.split(".")[0] == "ray" for name in targets)]
    assert users
    assert [module for module in users if module.startswith("gateway")] == []


def test_the_source_imports_no_mocks():
    assert [module for module, targets in imports().items() if any("unittest" in name for name in targets)] == []
