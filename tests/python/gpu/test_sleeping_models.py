"""One model sleeps while another, made in a tag of its own as the guide says, keeps working."""

from support.machines import Machine

PRELUDE = """
    import torch
    def paused(): return millpond.stats(0).paused_bytes
"""


def test_the_random_generator_and_the_workspaces_stay():
    source = """
    models = {}
    for name in "first", "second":
        with millpond.tag(name):
            x = torch.ones(2048, 2048, device="cuda")
            x @ x
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                y = torch.nn.functional.dropout(torch.addmm(x[0], x, x) / 2049)
                z = x[:8].reshape(2, -1) @ x[:8].reshape(-1, 2)
        models[name] = graph, x, y, z
    for sleeper, worker in ("first", "second"), ("second", "first"):
        millpond.pause(sleeper, discard=sleeper == "second")
        assert paused() >= 3 * x.nbytes
        graph, x, y, z = models[worker]
        graph.replay()
        assert abs(y.mean().item() - 1) < 0.01 and z.min().item() == 8192
        millpond.resume(sleeper)
    """
    Machine().run(PRELUDE + source)


def test_the_dropout_state_of_recurrent_layers_stays():
    source = """
    models = []
    for name in "first", "second":
        with millpond.tag(name):
            models.append(model := torch.nn.LSTM(32, 32, 2, dropout=0.5).cuda())
            model(data := torch.ones(4, 4, 32, device="cuda"))
    millpond.pause("first")
    assert paused() > 0 and model(data)[0].isfinite().all()
    """
    Machine().run(PRELUDE + source)


def test_the_one_pool_of_reduce_overhead_is_paused_once_both_models_are():
    source = """
    def first(x): return (x @ x).relu() + 1
    def second(x): return (x @ x).relu() + 2
    def result(name):
        function, x = models[name]
        with millpond.tag(name), torch.no_grad():
            torch.compiler.cudagraph_mark_step_begin()
            return function(x).max().item()
    models = {}
    for function in first, second:
        with millpond.tag(name := function.__name__):
            x = torch.ones(1024, 1024, device="cuda")
            models[name] = torch.compile(function, mode="reduce-overhead"), x
        assert [result(name) for _ in range(3)] == [1024 + len(models)] * 3
    private = millpond.stats(0).private_bytes
    millpond.pause("first")
    assert result("second") == 1026 and millpond.stats(0).private_bytes == private
    millpond.pause("second")
    assert millpond.stats(0).private_bytes < private
    millpond.resume("first")
    assert result("first") == 1025
    """
    Machine().run(PRELUDE + source, TORCHINDUCTOR_COMPILE_THREADS="1")
