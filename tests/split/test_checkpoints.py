import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

from keras_extgrad import split
from keras_extgrad.split.server import checkpoints

from .halves import ask, assert_same, batch, connect, serve, top, train, weights
from .proxy import MessageProxy, once

pytestmark = pytest.mark.once


def stateful(**options):
    """A small server with buffers, optimizer state and a schedule, the same on any machine."""
    module = nn.Sequential(nn.BatchNorm1d(10), nn.Linear(10, 10))
    with torch.no_grad():
        module[1].weight.copy_(torch.arange(100.0).sin().view(10, 10) / 3)
        module[1].bias.zero_()
    optimizer = torch.optim.Adam(module.parameters(), 0.01, eps=1e-4)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])
    return module, serve(module, optimizer=optimizer, scheduler=scheduler, **options)


def after(steps, **options):
    module, server = stateful(**options)
    with server:
        train(connect(server.address), steps)
    return weights(module)


def test_a_restarted_server_goes_on_as_if_it_had_not_stopped(tmp_path):
    after(range(3), checkpoint_dir=tmp_path)
    assert_same(after(range(3, 6), checkpoint_dir=tmp_path), after(range(6)))


class Jitter(nn.Module):
    def forward(self, x):
        return x * (1 + random.random()) + np.random.normal()


def test_a_restarted_server_goes_on_with_its_random_numbers(tmp_path):
    def run(*stretches, **options):
        gradients = []
        for steps in stretches:
            random.seed(0), np.random.seed(0)  # As the server's script does at each start.
            module = top(10, nn.Dropout(), Jitter())
            with serve(module, defense="max_norm", seed=0, **options) as server:
                gradients += train(client := connect(server.address), steps)
                if steps[-1] == 2:  # A pass that is never applied follows the last checkpoint.
                    client.checkpoint()
                    ask(client, batch(), 3), client.close()
                    gradients += train(client, range(3, 6)) if len(stretches) == 1 else []
        return gradients + weights(module)

    assert_same(run(range(3), range(3, 6), checkpoint_dir=tmp_path), run(range(3)))


def test_a_server_that_draws_no_random_numbers_leaves_those_of_its_process_alone(tmp_path):
    after(range(2), checkpoint_dir=tmp_path)
    module = nn.Sequential(nn.BatchNorm1d(10), nn.Linear(10, 10))
    before = torch.get_rng_state()
    assert split.Server(module, checkpoint_dir=tmp_path).step == 2
    assert torch.equal(torch.get_rng_state(), before)


def test_a_checkpoint_of_format_1_still_resumes(tmp_path):
    # The file is what `after(range(3), checkpoint_dir=...)` wrote in release 0.1.0.
    shutil.copytree(Path(__file__).parent / "format_1", tmp_path, dirs_exist_ok=True)
    assert_same(after(range(3, 6), checkpoint_dir=tmp_path), after(range(6)), atol=1e-5)


def test_only_the_newest_checkpoints_stay(tmp_path):
    after(range(9), checkpoint_dir=tmp_path, checkpoint_every=2, keep_checkpoints=3)
    steps = [checkpoints.read_progress(path)["step"] for path in sorted(tmp_path.iterdir())]
    assert steps == [6, 8, 9]


def test_a_write_that_fails_halfway_leaves_the_last_checkpoint_and_the_step(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError("No space left on device")

    after(range(2), checkpoint_dir=tmp_path)
    _, server = stateful(checkpoint_dir=tmp_path, checkpoint_every=1, keep_checkpoints=1)
    with server, monkeypatch.context() as patch:
        patch.setattr("os.fsync", disk_full)
        train(connect(server.address), [2, 3])
        assert (server.step, stateful(checkpoint_dir=tmp_path)[1].step) == (4, 2)


def test_a_file_that_cannot_be_resumed_from_is_an_error(tmp_path):
    after(range(1), checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match="does not fit this model"):
        serve(checkpoint_dir=tmp_path)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="damaged"):
        stateful(checkpoint_dir=tmp_path)
    path.write_bytes(safetensors.numpy.save({}, {"format": "2"}))
    with pytest.raises(ValueError, match="has format 2, and this release reads format 1"):
        stateful(checkpoint_dir=tmp_path)


def test_the_server_goes_back_to_the_clients_step_only_when_asked(tmp_path):
    module, server = stateful(checkpoint_dir=tmp_path, checkpoint_every=3)
    with server:
        client = connect(server.address)
        train(client, range(5))
        with pytest.raises(split.SplitError, match=r"disagree.* at step 3.* applied 5 steps"):
            ask(client, batch(), step=3)
        with pytest.warns(UserWarning, match="gone from step 5 to step 3"):
            client.resume(("a", 3))
        assert stateful(checkpoint_dir=tmp_path)[1].step == 3
        train(client, range(3, 6))
    assert_same(weights(module), after(range(6)))


def test_without_a_checkpoint_of_that_step_the_client_must_insist():
    with serve() as server:
        client = connect(server.address)
        with pytest.raises(split.SplitError, match=r"at step 7.*no checkpoint.*force=True"):
            client.resume(("a", 7))
        client.resume(("a", 7), force=True)
        train(client, [7])
        assert server.step == 1


def test_going_back_never_undoes_another_clients_steps():
    with serve(checkpoint_every=1) as server:
        client = connect(server.address)
        train(client, range(2))
        train(connect(server.address), range(1), name="b")
        with pytest.raises(split.SplitError, match="undo other clients' steps"):
            client.resume(("a", 1))
        assert server.step == 3


def test_a_commit_whose_reply_is_lost_in_a_restart_is_applied_once(tmp_path):
    def restart(data):
        first.stop()
        second.append(stateful(checkpoint_dir=tmp_path, port=int(first.address.split(":")[1])))
        second[0][1].start()
        return "cut"

    (_, first), second = stateful(checkpoint_dir=tmp_path), []
    with first, MessageProxy(first.address, once("down", restart, lambda h: h["id"] == 5)) as proxy:
        train(connect(proxy.address, retries=3), range(4))
    module, server = second[0]
    server.stop()
    assert_same(weights(module), after(range(4)))
