"""One library's calls beside another's stalled work. usage: millpond run bystanders.py CASE"""

import threading

import cupy
import torch
from stalling import FRAME, MIB, Poller, case, filled, pass_frames, peak_held, run_case

import millpond


def feed(stream, counter):
    counter.data.memset_async(0, 1, stream)


def stalled(stream, poller):
    stream.wait_stream(torch.cuda.ExternalStream(poller.stream.ptr))
    return stream


@case
def two_streams_of_cupy_read_the_same_weights():
    poller, second, weights = Poller(), cupy.cuda.Stream(non_blocking=True), filled(MIB)
    for take in cupy.asarray, cupy.from_dlpack:
        with poller.stream:
            take(weights)
        with poller.waiting(), second:
            take(weights)
            second.synchronize()


@case
def two_streams_of_pytorch_read_the_same_weights():
    poller, second, weights = Poller(), torch.cuda.Stream(), cupy.ones(MIB, "uint8")
    first = torch.cuda.Stream()
    for take in lambda array: torch.as_tensor(array, device="cuda"), torch.from_dlpack:
        with poller.waiting():
            with torch.cuda.stream(stalled(first, poller)):
                take(weights)
            with torch.cuda.stream(second):
                take(weights)
            second.synchronize()


@case
def a_write_on_any_stream_of_the_recipient_is_seen_by_the_owner():
    writer, other = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    tensor = filled(MIB, 0)
    tensor.min().item()
    with writer:
        array = cupy.from_dlpack(tensor)
        with torch.cuda.stream(torch.cuda.ExternalStream(writer.ptr)):
            torch.cuda._sleep(200_000_000)
        array.data.memset_async(7, MIB)
    with other:
        cupy.from_dlpack(tensor)
        assert torch.from_dlpack(array).min().item() == 7


@case
def free_all_blocks_with_nothing_of_cupys_to_free():
    poller, _kept = Poller(), cupy.ones(MIB, "uint8")
    cupy.get_default_memory_pool().free_all_blocks()
    filled(FRAME)
    with poller.waiting():
        filled(FRAME)
        cupy.get_default_memory_pool().free_all_blocks()
    assert millpond.stats().held_bytes >= FRAME


@case
def frames_to_pytorch_beside_a_stream_that_cupy_keeps_feeding():
    poller, counter = Poller(), cupy.empty(1, "uint8")

    def frames(count):
        for _ in range(count):
            torch.from_dlpack(cupy.empty(FRAME, "uint8")).fill_(1)
            feed(poller.stream, counter)
            torch.cuda.current_stream().synchronize()

    frames(2)
    with poller.waiting():
        frames(40)
    assert peak_held() <= 2 * FRAME, peak_held()


@case
def a_stream_of_cupys_that_the_recipient_can_reach_keeps_the_block():
    def through_pytorch(array, stream):
        tensor = torch.from_dlpack(array)
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            tensor[:1].fill_(0)

    def through_an_unknown_library(array, stream):
        address = array.__cuda_array_interface__["data"][0]
        cupy.cuda.runtime.memsetAsync(address, 0, 1, stream.ptr)

    filled(4)[:1].fill_(0)
    for use in through_pytorch, through_an_unknown_library:
        poller, array = Poller(), cupy.empty(FRAME, "uint8")
        address = array.data.ptr
        with poller.waiting():
            use(array, poller.stream)
            del array
            assert cupy.empty(FRAME, "uint8").data.ptr != address, use.__name__


@case
def every_way_to_a_handle_of_pytorchs_keeps_the_block():
    def through_cupy(stream):
        with torch.cuda.stream(stream):
            return cupy.cuda.ExternalStream(torch._C._cuda_getCurrentRawStream(0)).ptr

    poller = Poller()
    for handle_of in lambda stream: stream.native_handle, through_cupy:
        stream, tensor = torch.cuda.Stream(), filled(FRAME)
        address = tensor.data_ptr()
        with poller.waiting():
            handle = handle_of(stalled(stream, poller))
            cupy.cuda.runtime.memsetAsync(cupy.asarray(tensor).data.ptr, 0, 4, handle)
            del tensor
            assert not stream.query()
            assert filled(FRAME).data_ptr() != address, handle_of.__name__


@case
def frames_beside_a_fed_stream_that_once_imported_an_array():
    poller, background = Poller(), torch.cuda.Stream()
    with torch.cuda.stream(background):
        counter = torch.from_dlpack(cupy.zeros(4, "uint8"))

    def count():
        with torch.cuda.stream(background):
            counter.add_(1)

    pass_frames(2, count)
    with poller.waiting():
        background.wait_stream(torch.cuda.ExternalStream(poller.stream.ptr))
        pass_frames(40, count)
    assert peak_held() <= 2 * FRAME + 2 * MIB, peak_held()


@case
def frames_from_a_pool_of_their_own():
    poller, own = Poller(), cupy.cuda.MemoryPool()

    def frames(count):
        for _ in range(count):
            with cupy.cuda.using_allocator(own.malloc):
                torch.from_dlpack(cupy.empty(FRAME, "uint8")).fill_(1)
            torch.cuda.current_stream().synchronize()

    frames(4)
    with poller.waiting():
        frames(40)
    assert own.total_bytes() <= 2 * FRAME, own.total_bytes()


@case
def a_stream_for_each_request_beside_a_fed_stream():
    poller, counter = Poller(), cupy.empty(1, "uint8")

    def request():
        with cupy.cuda.Stream(non_blocking=True) as stream:
            cupy.empty(FRAME, "uint8").data.memset_async(0, MIB)
        stream.synchronize()

    with poller.waiting():
        for _ in range(40):
            feed(poller.stream, counter)
            request()
    assert peak_held() <= 8 * FRAME, peak_held()


@case
def pytorchs_fraction_holds_up_no_stream_of_cupys():
    torch.cuda.set_per_process_memory_fraction(4 * FRAME / torch.cuda.mem_get_info()[1])
    copier, worker = torch.cuda.Stream(), torch.cuda.Stream()
    with cupy.cuda.Stream(non_blocking=True) as urgent:
        counter = cupy.empty(1, "uint8")
    for _ in range(12):
        with torch.cuda.stream(copier):
            batch = filled(FRAME)
        worker.wait_stream(copier)
        batch.record_stream(worker)
        with torch.cuda.stream(worker):
            torch.cuda._sleep(200_000_000)
    feed(urgent, counter)
    urgent.synchronize()
    assert not worker.query()
    assert millpond.stats().device_waits == 0
    assert torch.cuda.max_memory_reserved() <= 4 * FRAME + 2 * MIB


@case
def a_refusal_by_a_bounded_pool_of_the_drivers():
    from cuda.bindings import driver

    poller, properties = Poller(), driver.CUmemPoolProps()
    properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.maxSize = FRAME
    _, bounded = driver.cuMemPoolCreate(properties)
    filled(4 * FRAME)
    with poller.waiting():
        filled(4 * FRAME)
        status, _ = driver.cuMemAllocFromPoolAsync(16 * FRAME, bounded, 0)
    assert status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
    assert millpond.stats().held_bytes >= 4 * FRAME


@case
def frames_while_another_thread_captures():
    began, done, counter = threading.Event(), threading.Event(), filled(4)

    def capture():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            counter.add_(1)
            began.set()
            done.wait(10)
        graph.replay()

    def frames(count):
        with torch.cuda.stream(home), reader:
            for _ in range(count):
                cupy.asarray(filled(FRAME)).data.memset_async(0, MIB)
                reader.synchronize()

    home, reader = torch.cuda.Stream(), cupy.cuda.Stream(non_blocking=True)
    frames(4)
    (thread := threading.Thread(target=capture)).start()
    began.wait(10)
    frames(40)
    done.set()
    thread.join()
    torch.cuda.synchronize()
    assert counter.tolist() == [2] * 4
    assert peak_held() <= 4 * FRAME, peak_held()


@case
def empty_cache_after_a_copy_that_nobody_recorded():
    side, target = torch.cuda.Stream(), filled(12 * MIB, 0)
    source, _neighbour = filled(12 * MIB, 7), filled(12 * MIB)
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        target.copy_(source)
    del source
    torch.cuda.empty_cache()
    filled(12 * MIB, 9)
    torch.cuda.synchronize()
    assert target.max().item() == 7


if __name__ == "__main__":
    run_case()
