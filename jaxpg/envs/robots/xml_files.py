"""The MJCF files of Gymnasium and of users."""

import os
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING

from jaxpg.physics.mujoco_api import import_mujoco

if TYPE_CHECKING:
    from mujoco import MjModel


def read_model(xml_file: str | os.PathLike) -> "MjModel":
    """Compile `xml_file`, which is the file name of one of Gymnasium's models, or a path."""
    mujoco = import_mujoco()
    spec = mujoco.MjSpec.from_file(str(resolve_xml_path(xml_file)))
    # `settotalmass` is deprecated, so MuJoCo's compiler would warn and write a log file in the
    # working directory. It is applied after compilation instead.
    total_mass, spec.compiler.settotalmass = spec.compiler.settotalmass, -1
    model = spec.compile()
    if total_mass > 0:
        mujoco.mj_setTotalmass(model, total_mass)
        mujoco.mj_setConst(model, mujoco.MjData(model))
    return model


def resolve_xml_path(xml_file: str | os.PathLike) -> Path:
    """Return the absolute path of `xml_file`. Gymnasium's file names take precedence."""
    assets_directory = Path(str(files("gymnasium") / "envs/mujoco/assets"))
    is_bundled = xml_file in [path.name for path in assets_directory.iterdir()]
    path = assets_directory / xml_file if is_bundled else Path(xml_file).expanduser()
    if not path.is_file():
        raise FileNotFoundError(
            f"xml_file {str(xml_file)!r} does not exist: pass the path of a file, or the name of "
            "one of Gymnasium's models, such as 'hopper.xml'"
        )
    return path.resolve()
