import signal
import subprocess
import sys
from itertools import islice

import av
import pytest

from boxwright.cli.signals import interrupt_on_termination
from boxwright.filesystem import create_directory_atomically
from support.output_files import SAVED_RUN_DIRECTORY, requires_posix_signals
from support.videos import write_video

pytestmark = requires_posix_signals


@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGHUP"])
def test_termination_removes_staging_directory(tmp_path, set_signal_handler, signal_name):
    signal_number = signal.Signals[signal_name]
    set_signal_handler(signal_number, signal.SIG_DFL)
    with pytest.raises(SystemExit) as raised, interrupt_on_termination(), create_directory_atomically(tmp_path / "out"):
        signal.raise_signal(signal_number)
    assert raised.value.code == 128 + signal_number
    assert list(tmp_path.iterdir()) == []


def test_ignored_hangup_stays_ignored(set_signal_handler):
    set_signal_handler(signal.SIGHUP, signal.SIG_IGN)
    with interrupt_on_termination():
        assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN


@pytest.mark.slow
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM"])
def test_signal_leaves_playable_video(tmp_path, set_signal_handler, signal_name):
    signal_number = signal.Signals[signal_name]
    set_signal_handler(signal_number, signal.SIG_DFL)  # A child process would inherit an ignored signal.
    video_path = write_video(tmp_path / "clip.mp4", range(1500), size=(64, 48))
    arguments = ["predict", video_path, "--model", SAVED_RUN_DIRECTORY, "--json", "--out", tmp_path / "out"]
    command = [sys.executable, "-m", "boxwright", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert len(list(islice(process.stdout, 20))) == 20
        process.send_signal(signal_number)
        _, error_output = process.communicate()
    assert process.returncode == 128 + signal_number, error_output
    with av.open(tmp_path / "out/clip.mp4") as container:
        assert 20 <= len(list(container.decode(video=0))) < 1500
