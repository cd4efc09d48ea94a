"""`Video`, and its GIF and MP4 encoders."""

import base64
import io
import os
import subprocess
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import IO

import numpy as np

GIF_COLOR_COUNT = 128
PALETTE_FRAME_COUNT = 8  # the maximum number of frames from which a GIF's palette is computed


@dataclass(frozen=True, eq=False, repr=False)
class Video:
    """A rendered episode, as `Agent.render` returns it. A notebook displays it as a GIF.

    Attributes:
        frames: uint8 `[T, height, width, 3]`, in RGB.
        fps: The playback rate, in frames per second.
    """

    frames: np.ndarray
    fps: float

    def save(self, path: str | os.PathLike) -> None:
        """Write the video to a file, and create the file's directory if needed.

        Args:
            path: The file. Its suffix, `.gif` or `.mp4`, selects the format.

        Raises:
            ValueError: If `path` has another suffix.
            ImportError: For an MP4, if `jaxpg[video]` is not installed.
            OSError: If the file cannot be written.
        """
        path = validate_video_path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix.lower() == ".gif":
            self._write_gif(path)
        else:
            self._write_mp4(path)

    def __repr__(self) -> str:
        return f"Video({len(self.frames)} frames, {len(self.frames) / self.fps:.1f} s)"

    def _repr_html_(self) -> str:
        buffer = io.BytesIO()
        self._write_gif(buffer)
        return f'<img src="data:image/gif;base64,{base64.b64encode(buffer.getvalue()).decode()}">'

    def _write_gif(self, file: Path | IO[bytes]) -> None:
        from PIL import Image

        # All frames share one palette, which is fast and does not flicker.
        stride = 1 + len(self.frames) // PALETTE_FRAME_COUNT
        palette = Image.fromarray(np.concatenate(self.frames[::stride])).quantize(GIF_COLOR_COUNT)
        images = [
            Image.fromarray(frame).quantize(palette=palette, dither=Image.Dither.NONE)
            for frame in self.frames
        ]
        images[0].save(
            file, "GIF", save_all=True, append_images=images[1:], duration=1000 / self.fps, loop=0
        )

    def _write_mp4(self, path: Path) -> None:
        # The writer of `imageio_ffmpeg` forks, which is unsafe in a process that uses JAX.
        from imageio_ffmpeg import get_ffmpeg_exe

        _, height, width, _ = self.frames.shape
        input_options = f"-f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {self.fps} -i -"
        options = f"-y -v error {input_options} -pix_fmt yuv420p".split()
        process = subprocess.run(
            [get_ffmpeg_exe(), *options, str(path)],
            input=self.frames.tobytes(),
            capture_output=True,
        )
        if process.returncode:
            raise OSError(f"could not write {path}: {process.stderr.decode(errors='replace')}")


def validate_video_path(path: str | os.PathLike) -> Path:
    """Return `path` as an absolute path, or raise if no installed encoder matches its suffix."""
    absolute_path = Path(path).expanduser().absolute()
    suffix = absolute_path.suffix.lower()
    if suffix not in (".gif", ".mp4"):
        raise ValueError(f"a video's path must end in .gif or .mp4, and {path} does not")
    if suffix == ".mp4" and not find_spec("imageio_ffmpeg"):
        raise ImportError('an MP4 needs FFmpeg: pip install "jaxpg[video]", or save a .gif')
    return absolute_path
