"""Video stream servers on the loopback interface."""

import base64
import io
import socketserver
import struct
import threading
from contextlib import contextmanager, suppress
from itertools import count

import av
from PIL import Image

from support.videos import create_video_image

PASSWORD = "s3cret"
AUTHORIZATION = f"Basic {base64.b64encode(f'admin:{PASSWORD}'.encode()).decode()}"
FRAME_RATE = 50
RTP_CLOCK_RATE = 90_000


class StreamServer(socketserver.ThreadingTCPServer):
    """Requires a password. Connection i gets `frame_counts[i]` frames, and later ones get an error."""

    daemon_threads = True

    def __init__(self, handler_type, frame_counts, *, stalls=False, content=b""):
        super().__init__(("127.0.0.1", 0), handler_type)
        self.frame_counts = list(frame_counts)
        self.stalls = stalls  # whether a connection stays open after its last frame
        self.content = content
        self.sent_count = 0
        self.stop_event = threading.Event()
        self.url = f"{handler_type.scheme}://admin:{PASSWORD}@127.0.0.1:{self.server_address[1]}/video"

    def generate_frame_indices(self):
        """Yield the frame indices of one connection, in real time."""
        frame_count = self.frame_counts.pop(0)
        for index in count():
            if index >= frame_count or self.stop_event.wait(1 / FRAME_RATE):
                break
            self.sent_count += 1
            yield index
        if self.stalls:
            self.stop_event.wait()


class _Handler(socketserver.StreamRequestHandler):
    protocol = "HTTP/1.0"
    scheme = "http"

    def handle(self):
        with suppress(ConnectionError):
            while request_line := self.rfile.readline().decode():
                lines = iter(lambda: self.rfile.readline().decode().strip(), "")
                self.headers = dict(line.split(": ", 1) for line in lines)
                if self.headers.get("Authorization") != AUTHORIZATION:
                    self.send_response("401 Unauthorized", {"WWW-Authenticate": 'Basic realm="camera"'})
                elif not self.server.frame_counts:
                    self.send_response("503 Service Unavailable")
                elif self.serve_request(request_line.split()[0]):
                    return

    def send_response(self, status, headers=None, body=b""):
        headers = {"CSeq": self.headers.get("CSeq", 0), **(headers or {})}
        if body:
            headers["Content-Length"] = len(body)
        lines = [f"{self.protocol} {status}", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
        self.wfile.write("\r\n".join(lines).encode() + body)


class FileHandler(_Handler):
    def serve_request(self, method):
        self.send_response("200 OK", body=self.server.content)
        return True


class MjpegHandler(_Handler):
    def serve_request(self, method):
        buffer = io.BytesIO()
        create_video_image().save(buffer, "JPEG")
        jpeg = buffer.getvalue()
        self.send_response("200 OK", {"Content-Type": "multipart/x-mixed-replace; boundary=frame"})
        for _ in self.server.generate_frame_indices():
            self.wfile.write(b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(jpeg))
            self.wfile.write(jpeg + b"\r\n")
        return True


class RtspHandler(_Handler):
    """H.264 keyframes in single NAL unit packets (RFC 6184), interleaved on the RTSP connection."""

    protocol = "RTSP/1.0"
    scheme = "rtsp"

    def serve_request(self, method):
        if method == "DESCRIBE":
            description = b"v=0\r\ns=test\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\n"
            self.send_response("200 OK", {"Content-Type": "application/sdp"}, description)
        else:
            self.send_response("200 OK", {"Session": 1, "Transport": "RTP/AVP/TCP;unicast;interleaved=0-1"})
        if method != "PLAY":
            return False
        nal_units = _encode_keyframe(create_video_image())
        sequence_numbers = count()
        for frame_index in self.server.generate_frame_indices():
            for nal_unit in nal_units:
                marker_bit = 0x80 if nal_unit is nal_units[-1] else 0
                timestamp = frame_index * RTP_CLOCK_RATE // FRAME_RATE
                packet = struct.pack(">BBHII", 0x80, 96 | marker_bit, next(sequence_numbers), timestamp, 1) + nal_unit
                self.wfile.write(struct.pack(">cBH", b"$", 0, len(packet)) + packet)
        return True


def _encode_keyframe(image: Image.Image):
    codec = av.CodecContext.create("libx264", "w")
    codec.width, codec.height = image.size
    codec.pix_fmt = "yuv420p"
    codec.options = {"preset": "ultrafast", "crf": "30"}
    [packet] = [*codec.encode(av.VideoFrame.from_image(image)), *codec.encode(None)]
    return [nal_unit.rstrip(b"\0") for nal_unit in bytes(packet).split(b"\0\0\1")[1:]]


@contextmanager
def serve_stream(handler_type=MjpegHandler, frame_counts=(float("inf"),), **options):
    """Yield a running `StreamServer`."""
    with StreamServer(handler_type, frame_counts, **options) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.stop_event.set()
            server.shutdown()
