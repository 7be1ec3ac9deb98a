"""Work beside a kernel that waits for a signal. usage: millpond run independence.py CASE"""

import ctypes
import threading
import time

import cupy
import cupy.cublas
import torch
from stalling import FRAME, MIB, Poller, case, filled, pass_frames, peak_held, run_case

import millpond


@case
def signal_between_blocking_streams():
    poller = Poller(cupy.cuda.Stream())
    with poller.stream:
        scratch = cupy.empty(256 * MIB, "uint8")
        poller.launch()
        del scratch
    poller.signal_from(cupy.cuda.Stream())
    poller.check()


@case
def signal_after_a_tensor_was_handed_to_a_blocking_stream():
    poller, second, tensor = Poller(cupy.cuda.Stream()), cupy.cuda.Stream(), filled(MIB)
    poller.launch()
    with second:
        cupy.asarray(tensor)
    del tensor
    poller.signal_from(second)
    poller.check()


@case
def signal_from_the_first_side_stream():
    poller = Poller(cupy.cuda.Stream.null)
    scratch = filled(512 * MIB)
    poller.launch()
    del scratch
    _taken_from_pytorch = cupy.empty(256 * MIB, "uint8")
    poller.signal_from(cupy.cuda.Stream(non_blocking=True))
    poller.check()


@case
def frames_beside_a_waiting_kernel():
    poller = Poller()
    pass_frames(2)
    with poller.waiting():
        pass_frames(40)
    assert peak_held() <= 2 * FRAME, peak_held()


@case
def frames_beside_a_stream_that_pytorch_keeps_feeding():
    poller, background, counter = Poller(), torch.cuda.Stream(), filled(4)

    def feed():
        with torch.cuda.stream(background):
            counter.add_(1)

    pass_frames(2, feed)
    with poller.waiting():
        background.wait_stream(torch.cuda.ExternalStream(poller.stream.ptr))
        pass_frames(40, feed)
    assert peak_held() <= 2 * FRAME, peak_held()


@case
def every_kind_of_work_by_the_recipient_keeps_the_block():
    poller, runtime = Poller(), cupy.cuda.runtime
    side, target = poller.stream, cupy.empty((512, 512), "float32")
    with side:
        side.begin_capture()
        target.data.memset_async(0, 4)
        graph = side.end_capture()
    pointer = target.data.ptr
    uses = {
        "kernel": lambda x: x + 1,
        "copy": lambda x: target.data.copy_from_device_async(x.data, 4),
        "strided copy": lambda x: runtime.memcpy2DAsync(
            pointer, 8, x.data.ptr, 8, 4, 2, 3, side.ptr
        ),
        "fill": lambda x: x.data.memset_async(0, 4),
        "cuBLAS": lambda x: cupy.cublas.gemm("N", "N", x, x, out=target),
        "cuFFT": lambda x: cupy.fft.rfft(x),
        "graph": lambda _: graph.launch(side),
        "nothing": lambda _: None,
    }

    def is_reused_after(use):
        tensor = torch.ones(512, 512, device="cuda")
        address, array = tensor.data_ptr(), cupy.asarray(tensor)
        with side:
            use(array)
        del tensor, array
        later = [torch.empty(512, 512, device="cuda") for _ in range(8)]
        return address in [tensor.data_ptr() for tensor in later]

    for name, use in uses.items():
        is_reused_after(use)
        torch.cuda.synchronize()
        with poller.waiting():
            assert is_reused_after(use) == (name == "nothing"), name


@case
def a_stream_of_pytorchs_that_the_recipient_can_reach_keeps_the_block():
    poller = Poller()

    def by_handle(stream, array):
        cupy.cuda.runtime.memsetAsync(array.data.ptr, 0, 4, stream.cuda_stream)

    def handed_back(stream, array):
        tensor = torch.from_dlpack(array)
        with torch.cuda.stream(stream):
            tensor.fill_(0)

    for use in by_handle, handed_back:
        stream, tensor = torch.cuda.Stream(), filled(FRAME)
        address = tensor.data_ptr()
        with poller.waiting():
            stream.wait_stream(torch.cuda.ExternalStream(poller.stream.ptr))
            use(stream, cupy.asarray(tensor))
            del tensor
            assert filled(FRAME).data_ptr() != address, use.__name__


@case
def a_stream_or_a_thread_for_each_request():
    poller = Poller()

    def request(stream):
        with stream:
            cupy.empty(FRAME, "uint8").data.memset_async(0, MIB)
        stream.synchronize()

    with poller.waiting():
        for _ in range(40):
            request(cupy.cuda.Stream(non_blocking=True))
        for _ in range(40):
            thread = threading.Thread(target=request, args=(cupy.cuda.Stream.ptds,))
            thread.start()
            thread.join()
            time.sleep(0.01)  # Python's join returns before the thread has quite ended.
    assert peak_held() <= 8 * FRAME, peak_held()


@case
def growth_behind_a_busy_stream_goes_back():
    poller = Poller()
    pass_frames(2)
    with poller.waiting():
        for _ in range(32):
            array = cupy.asarray(filled(FRAME))
            array.data.memset_async(0, MIB, poller.stream)
    assert millpond.stats().held_bytes >= 32 * FRAME
    time.sleep(1.1)
    pass_frames(2)
    assert millpond.stats().held_bytes <= 4 * FRAME, millpond.stats()


@case
def empty_cache_with_nothing_to_give_back():
    poller, weights = Poller(), filled(4096)
    weights + 1
    with poller.waiting():
        weights + 1
        torch.cuda.empty_cache()


@case
def empty_cache_with_expandable_segments():
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    poller = Poller()
    filled(FRAME)
    with poller.waiting():
        filled(FRAME)
        torch.cuda.empty_cache()
    torch.cuda._sleep(100_000_000)
    filled(FRAME)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


@case
def a_fraction_caps_what_is_held():
    torch.cuda.set_per_process_memory_fraction(8 * FRAME / torch.cuda.mem_get_info()[1])
    copier, worker = torch.cuda.Stream(), torch.cuda.current_stream()
    for _ in range(60):
        with torch.cuda.stream(copier):
            batch = filled(FRAME)
        worker.wait_stream(copier)
        batch.record_stream(worker)
        torch.cuda._sleep(10_000_000)
    assert torch.cuda.max_memory_reserved() <= 8 * FRAME
    assert cupy.empty(16 * FRAME, "uint8").size


@case
def trim_under_a_green_stream():
    source, target, driver = filled(FRAME, 7), filled(FRAME, 0), ctypes.CDLL("libcuda.so.1")
    torch.cuda.synchronize()
    resource = (ctypes.c_uint64 * 64)()
    description, green, stream = (ctypes.c_void_p() for _ in range(3))
    assert driver.cuDeviceGetDevResource(0, resource, 1) == 0
    assert driver.cuDevResourceGenerateDesc(ctypes.byref(description), resource, 1) == 0
    assert driver.cuGreenCtxCreate(ctypes.byref(green), description, 0, 1) == 0
    assert driver.cuGreenCtxStreamCreate(ctypes.byref(stream), green, 1, 0) == 0
    driver.cuLaunchHostFunc(stream, ctypes.CDLL(None).usleep, ctypes.c_void_p(500_000))
    arguments = map(ctypes.c_uint64, (target.data_ptr(), source.data_ptr(), FRAME))
    driver.cuMemcpyAsync(*arguments, stream)
    del source
    torch.cuda.empty_cache()
    assert driver.cuStreamSynchronize(stream) == 0
    assert target.min().item() == 7
    assert driver.cuStreamDestroy_v2(stream) == 0
    assert driver.cuGreenCtxDestroy(green) == 0
    assert filled(2 * FRAME, 3).max().item() == 3


@case
def a_capture_reuses_a_block_once_its_streams_have_joined():
    torch._C._accelerator_setAllocatorSettings("graph_capture_record_stream_reuse:True")
    side, total = torch.cuda.Stream(), filled(FRAME, 0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        own = torch.cuda.current_stream()
        for _ in range(32):
            part = filled(FRAME)
            side.wait_stream(own)
            with torch.cuda.stream(side):
                total += part
            part.record_stream(side)
            address = part.data_ptr()
            del part
            assert filled(FRAME, 9).data_ptr() != address
            own.wait_stream(side)
            total += 1
    graph.replay()
    assert (total.min().item(), total.max().item()) == (64, 64)
    assert torch.cuda.memory_reserved() <= 4 * FRAME


@case
def compiled_code_may_read_a_streams_handle():
    side = torch.cuda.Stream()

    @torch.compile(backend="eager")
    def shifted(x):
        with torch.cuda.stream(side):
            return x + 1, torch.cuda.current_stream().cuda_stream

    assert shifted(filled(4))[1] == side.cuda_stream
    assert hash(side) == hash((side.cuda_stream, side.device))


if __name__ == "__main__":
    run_case()
