"""Loads the Python objects that a user refers to as `file.py:name`."""

import importlib.util
import sys
from pathlib import Path

from fedflock_common.config.seeds import derive_seed
from fedflock_common.config.settings import unknown


def load_object(reference: str, folder: Path) -> object:
    """Run the file and return the named object. Raise ValueError if either step fails."""
    file, _, name = reference.rpartition(":")
    try:
        path = (folder / file).resolve(strict=True)
        source = path.read_bytes() if path.is_file() else b""
    except (OSError, RuntimeError):  # RuntimeError: a loop of symbolic links
        raise ValueError(f"there is no file {folder / file}") from None
    # The module's name comes from the path and the content, so a user's `random.py` does not
    # shadow the standard module, and an edited file is run again.
    module_name = f"fedflock_user_{derive_seed(str(path), source.hex()):x}"
    if module_name not in sys.modules:
        spec = importlib.util.spec_from_file_location(module_name, path)
        if spec is None or spec.loader is None or not path.is_file():
            raise ValueError(f"{path} is not a Python file; write it as file.py:name")
        sys.modules[module_name] = module = importlib.util.module_from_spec(spec)
        try:
            exec(compile(source, path, "exec"), vars(module))  # a cached .pyc can be stale
        except (Exception, SystemExit) as error:
            del sys.modules[module_name]
            raise ValueError(f"{path} raised {type(error).__name__}: {error}") from error
    defined = vars(sys.modules[module_name])
    if name not in defined:
        public = (key for key in defined if not key.startswith("_"))
        raise ValueError(f"{path}: {unknown('name', name, public)}")
    return defined[name]


def absolute_reference(reference: str, folder: Path) -> str:
    """Make the path in `file.py:name` absolute. A built-in model's name is returned unchanged."""
    file, colon, name = reference.rpartition(":")
    return f"{(folder / file).resolve()}:{name}" if colon else reference
