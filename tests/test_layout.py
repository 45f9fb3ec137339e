import ast

from support import ROOT

# A module imports only from its own layer and from the layers before it.
LAYERS = [
    {"errors", "storage"},
    {"config"},
    {"runtime"},
    {"models"},
    {"diffusion"},
    {"masks"},
    {"data"},
    {"weights", "outputs"},
    {"method"},
    {"checkpoints"},
    {"scene"},
    {"inference"},
    {"visualization"},
    {"pytorch"},
    {"evaluation"},
    {"metrics"},
    {"export", "training"},
    {"model"},
    {"cli", "main", "__init__"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}


def list_imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def test_imports_follow_layer_order():
    for path in (ROOT / "ocd").rglob("*.py"):
        own = path.relative_to(ROOT / "ocd").parts[0].removesuffix(".py")
        for package, *rest in list_imports(path):
            assert package != "tensorflow" and (package != "torch" or own == "pytorch"), path
            assert own != "models" or package != "ml_collections", path
            if package == "ocd" and rest:
                assert LEVEL[rest[0]] <= LEVEL[own], (path, rest)


def test_presets_import_only_ocd():
    presets = list((ROOT / "configs").glob("*.py"))
    assert {package for path in presets for package, *_ in list_imports(path)} == {"ocd"}
