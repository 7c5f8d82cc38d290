"""Gloo ranks on loopback, forked after the imports: four go through the scenarios, then six run.

python exchange_worker.py FOLDER [SCENARIO ...]
"""

import contextlib
import functools
import gc
import io
import multiprocessing
import multiprocessing.connection
import os
import runpy
import signal
import socket
import stat
import struct
import sys
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from transformers import ByT5Tokenizer, PrinterCallback, Trainer, TrainingArguments

from hf_quant_integrations.accelerate import GradientExchange, quantize_gradients
from hf_quant_kernels import BackendError
from hf_quant_kernels.triton.launch import Launcher
from support.backends import relative_error
from support.tiny import quantized, saved, tiny_model

RANKS = 4
FORK = multiprocessing.get_context("fork")
FOLDER = Path(sys.argv[1])
BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "gradient_exchange.py"))
SIZES = (1, 63, 64, 700, 5, 2048, 130)
SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


def report(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def gradients(step, size=None, ranks=RANKS):
    """Every rank's gradient, which every rank can thus average."""
    return torch.randn(ranks, size or sum(SIZES), generator=torch.Generator().manual_seed(step))


def bound(grads, bits, roundings=3):
    """Without feedback, a rounding moves the mean by at most half a step of the largest value."""
    return roundings * grads.abs().max() / (2**bits - 2) * 1.0001


def assert_identical_on_all_ranks(tensor):
    first = tensor.detach().clone()
    dist.broadcast(first, 0)
    torch.testing.assert_close(tensor.detach(), first, rtol=0, atol=0, equal_nan=True)


def errors_of(exchange):
    tensors = exchange.state_dict()["tensors"]
    return torch.cat(
        [each.flatten() for name in sorted(tensors) for each in tensors[name]["errors"]]
    )


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def trained(model):
    return torch.cat([each.detach().flatten() for each in model.parameters() if each.requires_grad])


class Probe(torch.nn.Module):
    """Its gradient is its input. Parameters are used out of order, so DDP rebuilds its buckets."""

    def __init__(self, sizes=SIZES, dtype=torch.float32):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.zeros(each, dtype=dtype) for each in sizes)

    def forward(self, x, skipped=None):
        pairs = list(zip(self.weights, x.split([len(each) for each in self.weights]), strict=True))
        order = [*range(1, len(pairs), 2), *range(0, len(pairs), 2)]
        return sum(torch.mul(*pairs[index]).sum() for index in order if index != skipped)


def hooked(sizes=SIZES, dtype=torch.float32, ddp=None, **settings):
    model = DistributedDataParallel(Probe(sizes, dtype), **{"bucket_cap_mb": 0.002, **(ddp or {})})
    return model, quantize_gradients(
        model, **{"devices_per_node": 2, "backend": "torch", **settings}
    )


def exchanged(model, grads, scale=lambda loss: loss):
    model.zero_grad()
    scale(model(grads[dist.get_rank(model.process_group)])).backward()
    return torch.cat([each.grad for each in model.parameters()])


@scenario
def reduce_scatter_gives_the_mean_for_any_size_and_shape(rank):
    for devices in (1, 2, 4):
        for bits in (4, 8):
            exchange = GradientExchange(bits=bits, devices_per_node=devices, backend="torch")
            for size in (1, 3, 5, 255, 256, 1031):
                grads, length = gradients(size, size), -(-size // RANKS)
                mine = exchange.reduce_scatter(grads[rank], str(size))
                expected = grads.mean(0)[rank * length :][:length]
                assert mine.shape == expected.shape
                assert (
                    (mine - expected).abs() <= bound(grads, bits, 2 if devices == 2 else 1)
                ).all()
            # Nothing is clamped, so constants are exact but for float32's rounding.
            mine = exchange.reduce_scatter(torch.full((3, 100), rank + 1.0).T, "constant")
            torch.testing.assert_close(mine, torch.full((75,), 2.5))
            assert exchange.reduce_scatter(torch.ones(0, 3), "empty").shape == (0,)
    with pytest.raises(ValueError, match="another size"):
        exchange.reduce_scatter(torch.ones(999), "constant")
    for dtype, value in [(torch.float16, 60000), (torch.bfloat16, 1e-20), (torch.float32, 1e30)]:
        x = torch.full((8,), value, dtype=dtype)
        torch.testing.assert_close(exchange.reduce_scatter(x, str(dtype)), x[:2], rtol=1e-6, atol=0)


@scenario
def the_hook_gives_all_ranks_the_same_mean(rank):
    for devices, bits, size, dtype in [
        (2, 4, 64, torch.float32),
        (2, 8, 72, torch.float32),
        (1, 4, 128, torch.bfloat16),
        (4, 8, 64, torch.float16),
    ]:
        settings = {"bits": bits, "group_size": size, "devices_per_node": devices, "loco": False}
        model, _ = hooked(dtype=dtype, ddp={"gradient_as_bucket_view": bits == 8}, **settings)
        for step in range(3):
            # A group never holds two parameters, so small ones keep their precision.
            units = torch.cat([torch.full((n,), 100.0 ** -(i % 2)) for i, n in enumerate(SIZES)])
            grads = gradients(step)
            mean = exchanged(model, (grads * units).to(dtype))
            assert_identical_on_all_ranks(mean)
            assert (mean / units - grads.mean(0)).abs().max() <= bound(grads, bits)
            assert relative_error(mean / units, grads.mean(0)) < {4: 0.2, 8: 0.012}[bits]


@scenario
def it_follows_the_models_process_group(rank):
    three = dist.new_group([0, 2, 3])
    if rank == 1:
        with pytest.raises(ValueError, match="not in process_group"):
            GradientExchange(process_group=three)
        return
    model, exchange = hooked(ddp={"process_group": three}, bits=8, devices_per_node=None)
    assert exchange.state_dict()["setup"]["devices_per_node"] == 3
    grads = gradients(0, ranks=3)
    assert (exchanged(model, grads) - grads.mean(0)).abs().max() <= bound(grads, 8, 2)


@scenario
def nodes_are_found_and_settings_compared(rank):
    with mock.patch.dict(os.environ, GROUP_RANK=str(rank // 2)):
        assert GradientExchange().state_dict()["setup"]["devices_per_node"] == 2
    with pytest.raises(ValueError, match="All ranks need the same settings"):
        GradientExchange(bits=8 if rank == 3 else 4)
    with pytest.raises(ValueError, match="does not divide 4 ranks"):
        GradientExchange(devices_per_node=3)
    model = DistributedDataParallel(Probe())
    model.register_comm_hook(None, allreduce_hook)
    with pytest.raises(ValueError, match="one communication hook"):
        quantize_gradients(model)
    with pytest.raises(TypeError, match=r"weights\.0 is torch\.float64"):
        hooked(dtype=torch.float64)
    with pytest.raises(ValueError, match="skip_all_reduce_unused_params"):
        hooked(ddp={"skip_all_reduce_unused_params": True})
    with pytest.raises(BackendError, match="no group_quantize kernel"):
        GradientExchange(backend="native").reduce_scatter(torch.ones(8), "x")


@scenario
def triton_gives_the_same_bits(rank):
    (first, plain), (second, fused) = (
        hooked(ddp={"bucket_cap_mb": 1}, backend=backend) for backend in ("torch", "triton")
    )
    with mock.patch.object(Launcher, "launch", autospec=True, side_effect=Launcher.launch) as spy:
        for step in range(2):
            assert torch.equal(
                exchanged(first, gradients(step)), exchanged(second, gradients(step))
            )
    assert spy.call_count == 2 * 4  # quantize, two sums, decode
    assert torch.equal(errors_of(plain), errors_of(fused))


@scenario
def feedback_keeps_the_error_from_adding_up(rank):
    """The same gradient 40 times. Each of the three roundings must be fed back to get this low."""
    grads, found = gradients(0), {}
    for loco in (True, False):
        model, exchange = hooked(ddp={"bucket_cap_mb": 1}, loco=loco)
        mean = sum(exchanged(model, grads) for _ in range(40)) / 40
        mine = sum(exchange.reduce_scatter(grads[rank], "x") for _ in range(40)) / 40
        expected = grads.mean(0).chunk(RANKS)[rank]
        found[loco] = relative_error(mean, grads.mean(0)), relative_error(mine, expected)
    report(f"Error of 40 steps' mean: {found[True][0]:.1%}, or {found[False][0]:.1%} without LoCo")
    assert max(found[True]) < 0.025
    assert min(found[False]) > 0.14


@scenario
def each_tensor_counts_its_own_calls_to_the_reset(rank):
    exchange, x = GradientExchange(reset_T=2, devices_per_node=2), gradients(0)[rank]
    results = {"a": [], "b": []}
    for name in "aababbab":
        results[name].append(exchange.reduce_scatter(x, name))
    for first, *others in results.values():
        assert [torch.equal(each, first) for each in others] == [False, False, True]


@scenario
def buckets_and_checkpoints_change_no_bit(rank):
    many, exchange = hooked(reset_T=4)
    one, _ = hooked(reset_T=4, ddp={"bucket_cap_mb": 1})
    layouts, results = [], []
    for step in range(7):
        results.append(exchanged(many, gradients(step)))
        assert torch.equal(results[-1], exchanged(one, gradients(step)))
        layouts.append(set(exchange._buckets.active))
        if step == 2:
            state = exchange.state_dict()
    assert layouts[0] != layouts[1] == layouts[-1] and len(layouts[1]) > 1, "DDP rebuilt nothing"
    resumed, other = hooked(reset_T=4)
    other.load_state_dict(through_a_file(state))
    for step in range(3, 7):
        assert torch.equal(exchanged(resumed, gradients(step)), results[step])
    other.reset()
    assert not torch.equal(exchanged(resumed, gradients(3)), results[3])

    states = [None] * RANKS
    dist.all_gather_object(states, state)
    for wrong, given, message in [
        (other, states[rank - 1], "saved with rank="),
        (hooked(bits=8)[1], state, "bits=4, not 8"),
        (hooked(devices_per_node=4)[1], state, "devices_per_node=2, not 4"),
        (hooked(SIZES[::-1])[1], state, "other trainable parameters"),
    ]:
        with pytest.raises(ValueError, match=message):
            wrong.load_state_dict(given)


@scenario
def a_non_finite_gradient_reaches_all_and_leaves_no_trace(rank):
    model, exchange = hooked()
    fresh = exchanged(model, gradients(1))
    for culprit, value, index in [(1, torch.nan, 0), (2, torch.inf, 1500), (3, -torch.inf, -1)]:
        grads = gradients(0) * 1e20  # as beside a real overflow
        grads[culprit, index] = value
        mean = exchanged(model, grads)
        assert mean[index].isnan()
        assert_identical_on_all_ranks(mean)
        assert not errors_of(exchange).any()
        assert torch.equal(exchanged(model, gradients(1)), fresh)
        assert errors_of(exchange).any()
        alone = GradientExchange(devices_per_node=2)
        assert alone.reduce_scatter(grads[rank], "x").isnan().all()
        assert not errors_of(alone).any()
    # Without gradients the errors decay, and must not reach a range whose reciprocal overflows.
    model, exchange = hooked(err_beta=0, ddp={"bucket_cap_mb": 1})
    exchanged(model, gradients(0) * 1e-25)
    for _ in range(20):
        assert exchanged(model, gradients(0) * 0).abs().max() < 1e-25


@scenario
def a_changing_loss_scale_changes_nothing(rank):
    scaler = torch.amp.GradScaler("cpu", growth_factor=16.0, growth_interval=1)
    (plain, _), (scaled, _) = hooked(), hooked(scaler=scaler)
    optimizer = torch.optim.SGD(scaled.parameters())
    for step in range(3):
        mean = exchanged(scaled, gradients(step), scaler.scale) / scaler.get_scale()
        assert torch.equal(mean, exchanged(plain, gradients(step)))
        scaler.step(optimizer)
        scaler.update()
    grads, before, scale = gradients(3), trained(scaled), scaler.get_scale()
    grads[2, 100] = 1e35  # overflows once scaled
    exchanged(scaled, grads, scaler.scale)
    scaler.step(optimizer)
    scaler.update()
    assert torch.equal(trained(scaled), before)
    assert scaler.get_scale() == scale / 2


@scenario
def accumulation_unused_parameters_and_uneven_inputs(rank):
    model, exchange = hooked(bits=8, ddp={"find_unused_parameters": True})
    grads = gradients(0)
    with model.no_sync():
        model(grads[rank], 3 if rank == 1 else None).backward()
    assert exchange.bytes_sent == 0
    model(grads[rank], 3 if rank == 1 else None).backward()
    grads[1].split(SIZES)[3].zero_()
    mean = torch.cat([each.grad for each in model.parameters()])
    assert relative_error(mean, 2 * grads.mean(0)) < 0.012

    model = DistributedDataParallel(Probe(), find_unused_parameters=True)
    model.module.weights[3].requires_grad_(False)  # it stays in DDP's buckets
    quantize_gradients(model, bits=8)
    model(grads[rank]).backward()
    assert relative_error(model.module.weights[5].grad, grads.mean(0).split(SIZES)[5]) < 0.012

    (static, _), (model, _) = hooked(ddp={"static_graph": True}), hooked()
    for step in range(3):
        assert torch.equal(exchanged(static, gradients(step)), exchanged(model, gradients(step)))

    model, _ = hooked(bits=8)
    with model.join():
        for step in range(3 if rank < 2 else 1):
            mean = exchanged(model, gradients(step))
    assert rank >= 2 or relative_error(mean, gradients(2)[:2].sum(0) / RANKS) < 0.012


def bytes_received():
    """What Linux has counted on this process's own TCP connections."""
    total = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.socket(fileno=os.dup(descriptor)) as connection:
                    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
                total += struct.unpack_from("Q", info, 128)[0]  # tcpi_bytes_received
    return total


@scenario
def four_bits_send_under_three_tenths_of_bf16(rank):
    sizes = [8 * 576, 8 * 192, 8 * 1536, 577] * 16
    grads = gradients(0, sum(sizes)).bfloat16()

    def traffic(model):
        for _ in range(2):  # DDP settles its buckets
            exchanged(model, grads)
        before = bytes_received()
        dist.barrier()  # no rank starts before all have read their counters
        exchanged(model, grads)
        dist.barrier()
        total = torch.tensor(bytes_received() - before)
        dist.all_reduce(total)
        return int(total)

    ring = RANKS * 2 * (RANKS - 1) / RANKS * 2 * sum(sizes)
    model, exchange = hooked(sizes, torch.bfloat16, {"bucket_cap_mb": 25})
    ours, plain = traffic(model), traffic(DistributedDataParallel(Probe(sizes, torch.bfloat16)))
    counted = RANKS * exchange.bytes_sent / 3
    report(f"Bytes in a step, for {sum(sizes)} values: {ours} against {plain} by TCP's count")
    report(f"and {counted:.0f} by bytes_sent, against {ring:.0f} for a ring")
    assert counted <= 0.3 * ring
    assert counted <= ours <= 0.3 * plain
    assert ours < 1.02 * counted


def lora(base=None):
    torch.manual_seed(0)
    config = LoraConfig(r=4, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")
    return get_peft_model(base or tiny_model(), config)


def batch(step, rank):
    ids = torch.randint(131, (2, 8), generator=torch.Generator().manual_seed(RANKS * step + rank))
    return {"input_ids": ids, "labels": ids}


@scenario
def accelerate_trains_a_quantized_model_and_resumes(rank):
    def run(steps, resumed=None):
        accelerator = Accelerator(cpu=True)
        model = lora(quantized(tiny_model(), "int4", method="nearest"))
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
        model, optimizer = accelerator.prepare(model, optimizer)
        exchange = quantize_gradients(model, accelerator, devices_per_node=2, backend="torch")
        if resumed:
            accelerator.load_state(resumed)
        for step in steps:
            accelerator.backward(model(**batch(step, rank)).loss)
            optimizer.step()
            optimizer.zero_grad()
            if step == 1:
                accelerator.save_state(FOLDER / "state")
                dist.barrier()
        assert exchange.bytes_sent > 0
        assert_identical_on_all_ranks(trained(model))
        return trained(model)

    whole = run(range(4))
    assert torch.equal(run(range(2, 4), FOLDER / "state"), whole)
    file = FOLDER / "state" / f"gradient_exchange_rank{rank}.pt"
    if rank == 0:
        file.unlink()
    else:
        file.write_bytes([b"", b"text", file.read_bytes()[:999]][rank - 1])
    with pytest.warns(UserWarning, match="starts with empty error buffers"):
        assert not torch.equal(run(range(2, 4), FOLDER / "state"), whole)


@scenario
def trainer_installs_saves_and_resumes(rank):
    data = [{key: ids[0] for key, ids in batch(step, 0).items()} for step in range(32)]

    def make(folder):
        arguments = TrainingArguments(
            FOLDER / folder,
            max_steps=4,
            save_steps=2,
            learning_rate=1e-2,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            use_cpu=True,
            disable_tqdm=True,
        )
        trainer = Trainer(lora(), arguments, train_dataset=data)
        trainer.remove_callback(PrinterCallback)
        return trainer, quantize_gradients(trainer, devices_per_node=2, backend="torch")

    whole, exchange = make("whole")
    with pytest.raises(ValueError, match="already quantizes"):
        quantize_gradients(whole)
    whole.train()
    assert_identical_on_all_ranks(trained(whole.model))
    resumed, other = make("resumed")
    resumed.train(str(FOLDER / "whole" / "checkpoint-2"))
    assert torch.equal(trained(resumed.model), trained(whole.model))
    assert exchange.bytes_sent == 2 * other.bytes_sent > 0
    expected = errors_of(other)
    dist.barrier()
    other.reset()
    resumed.train(resume_from_checkpoint=True)  # again, from its last step
    assert torch.equal(errors_of(other), expected)

    # After this, Accelerate may leave the model unwrapped. Ranks must not then train apart.
    early, _ = make("early")
    early.evaluate(data[:4])
    try:
        early.train()
    except TypeError as error:
        assert "evaluate() or predict() ran before train()" in str(error)
    assert_identical_on_all_ranks(trained(early.model))


@scenario
def the_benchmarks_lora_run_ends_within_two_percent(rank):
    options = "--devices-per-node=2 --steps=30 --length=32 --learning-rate=1e-2 --runs 4-bit"
    results = BENCHMARK["compare"](str(FOLDER / "model"), *options.split())
    plain, ours = results.values()
    assert f"{ours['loss']:.4f}" in BENCHMARK["table"](results).splitlines()[-1]
    assert plain["loss"] < 0.7 * plain["untrained"]
    assert abs(ours["loss"] / plain["loss"] - 1) < 0.02
    assert ours["traffic"] <= 0.3
    assert ours["distance"] > 0


def one_rank_dies(rank, survivors):
    """The others stay alive until all have failed, so none learns of it from another's exit."""
    model, _ = hooked(ddp={"bucket_cap_mb": 1})
    for step in range(2):
        exchanged(model, gradients(step))
    dist.barrier()
    if rank == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match=r"Connection (closed|reset)|Broken pipe"):
        exchanged(model, gradients(2))
    survivors.wait(30)  # far under the group's timeout


def four_ranks(rank, scenarios, started, survivors):
    """Run the scenarios that have not been started, and then let one rank die."""
    last = functools.partial(one_rank_dies, survivors=survivors)
    first = started.value
    dist.barrier()  # Every rank has read the count before the first one changes it.
    for function in [*scenarios, last][first:]:
        if rank == 0:
            started.value += 1
        dist.barrier()
        function(rank)
        if function is not last:
            dist.barrier()
            report(f"passed {function.__name__}")


def six_ranks(rank):
    """With two nodes of two devices, mixing up nodes and devices would go unnoticed."""
    grads = gradients(0, ranks=6)
    for devices in (2, 3):
        many, exchange = hooked(bits=8, devices_per_node=devices)
        one, _ = hooked(bits=8, devices_per_node=devices, ddp={"bucket_cap_mb": 1})
        for _ in range(3):
            mean = exchanged(many, grads)
            assert torch.equal(mean, exchanged(one, grads))
            assert_identical_on_all_ranks(mean)
            assert relative_error(mean, grads.mean(0)) < 0.012
        mine = exchange.reduce_scatter(grads[rank], "x")
        assert relative_error(mine, grads.mean(0).chunk(6)[rank]) < 0.012
    dist.barrier()
    report("passed six_ranks")


def run_rank(function, rank, ranks, *arguments):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
    os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    store = f"file://{FOLDER}/store{ranks}"
    dist.init_process_group("gloo", store, timedelta(seconds=300), ranks, rank)
    function(rank, *arguments)


def exit_codes(function, count, *arguments):
    ranks = [
        FORK.Process(target=run_rank, args=(function, rank, count, *arguments))
        for rank in range(count)
    ]
    for process in ranks:
        process.start()
    while running := [each.sentinel for each in ranks if each.exitcode is None]:
        if any(each.exitcode == 1 for each in ranks):
            for process in ranks:
                process.kill()
        multiprocessing.connection.wait(running, timeout=1)
    return [each.exitcode for each in ranks]


def main():
    warnings.simplefilter("ignore")
    # On CPU ranks, Transformers 5.17 loads its optimizer to "cpu:0", which torch.load refuses.
    torch.serialization.register_package(
        99, lambda _: None, lambda storage, place: storage if place == "cpu:0" else None
    )
    # A head large enough for an adapter to make confident predictions with.
    model = tiny_model(vocab_size=384, tie_word_embeddings=False, initializer_range=0.1)
    ByT5Tokenizer().save_pretrained(saved(model, FOLDER / "model"))
    gc.freeze()  # or each rank's collector would copy every page that the imports filled
    waiting = [each for each in SCENARIOS if each.__name__ in sys.argv[2:] or not sys.argv[2:]]
    started = FORK.Value("i", 0)
    while started.value <= len(waiting):
        # A failure ends all the ranks, so new ones take up the scenarios that follow it.
        (FOLDER / f"store{RANKS}").unlink(missing_ok=True)
        before = started.value
        codes = exit_codes(four_ranks, RANKS, waiting, started, FORK.Barrier(RANKS - 1))
        assert started.value > before, "The ranks did not start."
    if codes == [0, 0, 0, -signal.SIGKILL]:
        print("passed one_rank_dies", flush=True)
    exit_codes(six_ranks, 6)
    gc.unfreeze()


if __name__ == "__main__":
    main()
