"""Objects that a user names as `file.py:name`."""

import importlib.util
import sys
from pathlib import Path

from fedflock_common.config.seeds import derive_seed
from fedflock_common.config.settings import unknown


def load_object(reference: str, folder: Path) -> object:
    """Run the file, and return what it defines under that name. Raises ValueError."""
    file, _, name = reference.rpartition(":")
    try:
        path = (folder / file).resolve(strict=True)
        source = path.read_bytes() if path.is_file() else b""
    except (OSError, RuntimeError):  # RuntimeError: a loop of symbolic links
        raise ValueError(f"there is no file {folder / file}") from None
    # Under a name of our own, so that a user's `random.py` hides nothing, and a file that
    # has been edited since is run again.
    module_name = f"fedflock_user_{derive_seed(str(path), source.hex()):x}"
    if module_name not in sys.modules:
        spec = importlib.util.spec_from_file_location(module_name, path)
        if spec is None or spec.loader is None or not path.is_file():
            raise ValueError(f"{path} is no Python file; write it as file.py:name")
        sys.modules[module_name] = module = importlib.util.module_from_spec(spec)
        try:
            exec(compile(source, path, "exec"), vars(module))  # a .pyc may miss a quick edit
        except (Exception, SystemExit) as error:
            del sys.modules[module_name]
            raise ValueError(f"{path} raised {type(error).__name__}: {error}") from error
    defined = vars(sys.modules[module_name])
    if name not in defined:
        public = (key for key in defined if not key.startswith("_"))
        raise ValueError(f"{path}: {unknown('name', name, public)}")
    return defined[name]


def located(reference: str, folder: Path) -> str:
    """A `file.py:name` that holds wherever it is used. A built-in model's name stays as it is."""
    file, colon, name = reference.rpartition(":")
    return f"{(folder / file).resolve()}:{name}" if colon else reference
