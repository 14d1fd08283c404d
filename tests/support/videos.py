"""Generated video files."""

from fractions import Fraction

import av
from PIL import ImageOps

from support.shapes import draw_shapes

TIME_BASE = Fraction(1, 100)


def create_video_image(size=(256, 192)):
    """Return the image that each frame of `write_video` displays."""
    return draw_shapes(1002)[0].resize(size)


def write_video(path, timestamps, rotation=0, size=(256, 192), *, is_mirrored=False, codec="mpeg4", muxer_options=None):
    """Write one frame per timestamp, in hundredths of a second. The display matrix rotates, then mirrors."""
    displayed = create_video_image(size)
    stored = (ImageOps.mirror(displayed) if is_mirrored else displayed).rotate(-rotation, expand=True)
    with av.open(str(path), "w", container_options=muxer_options) as container:
        stream = container.add_stream(codec, 100, {"b": "8M"})
        stream.codec_context.width, stream.codec_context.height = stored.size
        stream.time_base = TIME_BASE
        stream.set_display_rotation(rotation, hflip=is_mirrored)
        for timestamp in timestamps:
            frame = av.VideoFrame.from_image(stored)
            frame.pts = timestamp
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def truncate_file(path, fraction=0.6):
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * fraction)])
    return path
