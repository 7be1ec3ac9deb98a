"""Pages that are partly idle make room, and the blocks on them keep their bytes."""

import pytest

from support import program


@pytest.mark.parametrize(
    "leave_2_gib",
    [
        pytest.param("millpond.set_limit(2 << 30)", id="limit"),
        pytest.param(
            "cupy.cuda.runtime.malloc(cupy.cuda.runtime.memGetInfo()[0] - (2 << 30))",
            id="card",
            marks=pytest.mark.exclusive,
        ),
    ],
)
def test_a_large_tensor_fits_where_every_second_of_many_smaller_ones_was(leave_2_gib):
    program(f"""
        import millpond; millpond.install()
        import cupy, torch
        def filled(mib, value):
            return torch.full((mib << 20,), value, dtype=torch.uint8, device="cuda")
        def has_only(tensor, value):
            return tensor.min().item() == value == tensor.max().item()
        has_only(filled(17, 0), 0), torch.cuda.empty_cache()
        {leave_2_gib}
        kept = [filled(17, value) for value in range(116)][::2]
        large = filled(900, 255)
        assert all(has_only(tensor, 2 * index) for index, tensor in enumerate(kept))
        assert has_only(large, 255) and millpond.stats().spilled_bytes == 0
    """)


def test_textures_and_graphs_of_survivors_outlast_a_split():
    pytest.importorskip("cuda.bindings")
    program("""
        import millpond; millpond.install(limit="2GiB")
        import cupy
        from cuda.bindings import driver
        from cupy.cuda import runtime, texture
        def checked(error, *made):
            assert error == driver.CUresult.CUDA_SUCCESS, error
            return made[0] if made else None
        def texture_of(array):
            kind = texture.ChannelFormatDescriptor(32, 0, 0, 0, runtime.cudaChannelFormatKindSigned)
            resource = texture.ResourceDescriptor(
                runtime.cudaResourceTypeLinear, arr=array, chDesc=kind, sizeInBytes=array.nbytes)
            return texture.TextureObject(resource, texture.TextureDescriptor())
        def last_of(source):
            value = cupy.empty(1, "int32")
            fetch((1,), (1,), (source, cupy.int32(COUNT - 1), value))
            return value.item()
        COUNT = 17 << 18
        fetch = cupy.RawKernel('''extern "C" __global__ void fetch(
            cudaTextureObject_t source, int at, int* value) {
            *value = tex1Dfetch<int>(source, at); }''', "fetch")
        kept = [cupy.full(COUNT, value, "int32") for value in range(116)][::2]
        textures = [texture_of(array) for array in kept]
        graph, context = checked(*driver.cuGraphCreate(0)), checked(*driver.cuCtxGetCurrent())
        for index, array in enumerate(kept):
            fill = driver.CUDA_MEMSET_NODE_PARAMS()
            fill.dst, fill.value = array.data.ptr, 1000 + index
            fill.elementSize, fill.width, fill.height = 4, COUNT, 1
            checked(*driver.cuGraphAddMemsetNode(graph, None, 0, fill, context))
        fills = checked(*driver.cuGraphInstantiate(graph, 0))

        large = cupy.zeros(900 << 20, "uint8")
        assert list(map(last_of, textures)) == list(range(0, 116, 2))
        checked(*driver.cuGraphLaunch(fills, 0))
        assert list(map(last_of, textures)) == list(range(1000, 1058)) and not large.any()
    """)
