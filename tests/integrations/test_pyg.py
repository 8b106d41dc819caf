"""`TransformerConv` against PyG's own layer in float64."""

import copy
import pickle
import runpy
import sys

import pytest
import torch

from tests.ops.harness import traced
from tests.ops.sparse_cases import with_hubs
from warploom import InputError, SparseMask

geometric = pytest.importorskip("torch_geometric")
pyg = pytest.importorskip("warploom.integrations.pyg")
TransformerConv, Theirs = pyg.TransformerConv, geometric.nn.TransformerConv
Theirs(1, 1)  # PyG now generates its layer's `propagate`, which a subclass must not inherit.

OPTIONS = {
    "plain": {},
    "heads": {"heads": 3, "aggr": "sum"},
    "averaged": {"heads": 2, "concat": False, "bias": False},
    "gated": {"heads": 2, "beta": True},
    "averaged_gated": {"heads": 2, "concat": False, "beta": True},
    "no_root": {"root_weight": False, "beta": True},
    "dropout_at_rest": {"dropout": 0.5},
}


@pytest.fixture
def kernel_calls(monkeypatch):
    calls, call = [], pyg.sparse_attention
    monkeypatch.setattr(pyg, "sparse_attention", lambda *a, **k: calls.append(a) or call(*a, **k))
    return calls


@pytest.fixture
def graph(device):
    """Features and edges."""
    return torch.randn(9, 7, device=device), torch.randint(9, (2, 20), device=device)


def assert_agree(use, device):
    """`use(make)` gives the same if `make` makes our layers as if it makes PyG's."""
    def result(kind):
        def make(*args, base=lambda kind: kind, **options):
            return base(kind)(*args or (7, 8), **options).to(device)

        torch.manual_seed(1)
        return use(make)

    torch.testing.assert_close(result(TransformerConv), result(Theirs))


def outcome(layer, features, edge_index, upstream):
    """The result, and the gradients of the features and of each parameter that has one."""
    like = next(layer.parameters())
    features = [x.to(like).detach().requires_grad_() for x in features]
    out = layer(features[0] if len(features) == 1 else tuple(features), edge_index.to(like.device))
    out.backward(upstream[:, :out.shape[1]].to(like))
    leaves = dict(layer.named_parameters()) | dict(enumerate(features))
    gradients = {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
    return {name: x.detach().cpu().float() for name, x in (gradients | {"out": out}).items()}


@pytest.mark.parametrize("in_channels", [7, (7, 5)])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_has_the_state_results_and_gradients_of_pyg(options, in_channels, device, kernel_calls):
    theirs = Theirs(in_channels, 32, **options).eval()
    ours = TransformerConv(in_channels, 32, **options).eval()
    ours.load_state_dict(theirs.state_dict())
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert repr(ours) == repr(theirs)
    features = [torch.randn(40, 7)] + [torch.randn(23, 5)] * (in_channels != 7)
    edge_index = with_hubs(len(features[-1]), 40, 50, 35).index
    arguments = (features, edge_index, torch.randn(len(features[-1]), 96) / 4)
    actual, expected = outcome(ours.to(device), *arguments), outcome(theirs.double(), *arguments)
    torch.testing.assert_close(actual, expected)
    assert len(kernel_calls) == 1


def test_sizes_may_come_from_a_call_or_from_a_state_dict():
    x, edge_index = torch.randn(9, 7), torch.randint(9, (2, 20))
    theirs, ours = Theirs(-1, 8), TransformerConv(-1, 8)
    expected = theirs(x, edge_index)
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours(x, edge_index), expected)
    assert TransformerConv((-1, -1), 8)(x, edge_index).shape == (9, 8)


def test_every_form_of_the_edges_gives_the_same():
    layer, x, edge_index = TransformerConv(7, 8), torch.randn(9, 7), torch.randint(9, (2, 20))
    expected = layer(x, edge_index)
    for edges in (SparseMask.from_edge_index(edge_index, 9), geometric.EdgeIndex(edge_index)):
        assert torch.equal(layer(x, edges), expected)
    with torch.inference_mode():
        assert torch.equal(layer(x, edge_index.clone()), expected)
    assert torch.equal(torch.compile(layer, backend="aot_eager")(x, edge_index.clone()), expected)


def test_dropout_acts_while_training_and_reset_draws_new_weights():
    layer = TransformerConv(7, 8, dropout=0.5)
    x, edge_index = torch.randn(9, 7), torch.randint(9, (2, 20))
    assert not torch.equal(layer(x, edge_index), layer(x, edge_index))
    before = layer.eval()(x, edge_index)
    layer.reset_parameters()
    assert not torch.equal(layer(x, edge_index), before)


def test_a_mask_is_shared_until_its_edges_change_or_go(graph):
    edge_index, known = graph[1].clone(), len(pyg._masks)
    mask = pyg._mask_of(edge_index, (9, 9))
    assert pyg._mask_of(edge_index, (9, 9)) is mask
    assert pyg._mask_of(edge_index, (9, 12)).shape == (12, 9)
    del edge_index
    assert len(pyg._masks) <= known


WRITES = {
    "in_place": lambda edges: edges[0].fill_(3),
    "through_data": lambda edges: edges.data[0].fill_(3),
    "through_numpy": lambda edges: edges.numpy()[0].fill(3),
    "new_data": lambda edges: setattr(edges, "data", edges[:, :5].clone()),
}


@pytest.mark.parametrize("write", WRITES)
def test_follows_edges_that_are_written(write, graph, device):
    if (write, device) == ("through_numpy", "cuda"):
        pytest.skip("NumPy cannot see a GPU's memory")

    def use(make):
        layer, x, edge_index = make(), graph[0], graph[1].clone()
        before = layer(x, edge_index)
        WRITES[write](edge_index)
        return before, layer(x, edge_index)

    assert_agree(use, device)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_a_cuda_graph_follows_its_edges_and_a_mask_never_waits(graph, kernel_calls, no_waiting):
    layer, (x, edge_index) = TransformerConv(7, 8).cuda().requires_grad_(False), graph
    mask, captured = SparseMask.from_edge_index(edge_index, 9), torch.cuda.CUDAGraph()
    before = layer(x, edge_index)
    with no_waiting():
        layer(x, mask)
    with torch.cuda.graph(captured):
        outs = layer(x, mask), layer(x, edge_index)
    assert len(kernel_calls) == 3
    edge_index[0] = 3
    captured.replay()
    torch.testing.assert_close(outs, (before, layer(x, edge_index)))


def test_a_loss_on_a_gradient(device, kernel_calls):
    edge_index = torch.tensor([[0, 1, 2, 0, 1], [2, 2, 1, 1, 0]], device=device)

    def use(make):
        layer, x = make(heads=2), torch.randn(3, 7, device=device, requires_grad=True)
        (force,) = torch.autograd.grad(layer(x, edge_index).sum(), x, create_graph=True)
        force.square().mean().backward()
        return [x.grad, *(each.weight.grad for each in layer.children() if hasattr(each, "weight"))]

    assert_agree(use, device)
    assert kernel_calls


def test_torch_func(graph, device):
    def use(make):
        layer, (x, edge_index) = make(), graph
        slopes = torch.func.jvp(lambda x: layer(x, edge_index), (x,), (x.cos(),))
        return slopes, torch.func.grad(lambda x: layer(x, edge_index).sum())(x)

    assert_agree(use, device)


def as_edges(edge_index, layer):
    """For our layer, a mask."""
    is_ours = isinstance(layer, TransformerConv)
    return SparseMask.from_edge_index(edge_index, 9) if is_ours else edge_index


BEYOND_THE_KERNEL = {
    "edge_features": ({"edge_dim": 8}, {"edge_attr": torch.arange(160.0).view(20, 8).sin()}),
    "edge_values": ({}, {"edge_attr": torch.arange(160.0).view(20, 1, 8).sin()}),
    "weights": ({}, {"return_attention_weights": False}),
    "max": ({"aggr": "max"}, {}),
    "mean": ({"aggr": "mean"}, {}),
    "reversed": ({"flow": "target_to_source"}, {}),
    "wide": ({"out_channels": 257}, {}),
}


@pytest.mark.parametrize("case", BEYOND_THE_KERNEL.values(), ids=BEYOND_THE_KERNEL)
def test_what_the_kernel_lacks_runs_on_pyg_s_path(case, graph, device):
    options, (x, edge_index) = dict(case[0]), graph
    width = options.pop("out_channels", 8)
    arguments = {k: v.to(device) if torch.is_tensor(v) else v for k, v in case[1].items()}

    def use(make):
        layer = make(7, width, **options)
        return [layer(x, edges, **arguments) for edges in (edge_index, as_edges(edge_index, layer))]

    assert_agree(use, device)


def test_float64(graph, device):
    assert_agree(lambda make: make().double()(graph[0].double(), graph[1]), device)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("form", ["coo", "csr", "sorted", "int32"])
def test_pyg_s_forms_of_edges(form, graph, device):
    x, edge_index = graph
    edges = {
        "coo": lambda: geometric.utils.to_torch_coo_tensor(edge_index, size=9),
        "csr": lambda: geometric.utils.to_torch_csr_tensor(edge_index, size=9),
        "sorted": lambda: geometric.EdgeIndex(edge_index, sparse_size=(9, 9)).sort_by("col")[0],
        "int32": edge_index.int,
    }[form]()

    def use(make):
        layer = make()
        given = edge_index if (form, type(layer)) == ("int32", Theirs) else edges
        return layer(x, given), layer(x, given)

    assert_agree(use, device)


@pytest.mark.parametrize("when", ["forward_pre", "forward"])
@pytest.mark.parametrize("step", ["propagate", "message", "aggregate"])
def test_hooks_run_until_they_are_removed(step, when, graph, device, kernel_calls):
    def use(make):
        layer, seen = make(), []

        def hook(module, inputs, output=None):
            seen.append(module)
            return None if output is None else 2 * output

        with getattr(layer, f"register_{step}_{when}_hook")(hook):
            hooked = layer(*graph)
        assert seen == [layer]
        return hooked, layer(*graph)

    assert_agree(use, device)
    assert len(kernel_calls) == 1


def unchanged(base):
    class Unchanged(base):
        pass

    return Unchanged


def own_message(base):
    class OwnMessage(base):
        def message(self, value_j):
            self._alpha = None
            return value_j.sin()

    return OwnMessage


def own_aggregate(base):
    class OwnAggregate(base):
        def aggregate(self, inputs, index, dim_size):
            return super().aggregate(inputs.sin(), index, dim_size=dim_size)

    return OwnAggregate


def own_update(base):
    class OwnUpdate(base):
        def update(self, inputs):
            return inputs.sin()

    return OwnUpdate


def own_propagate(base):
    class OwnPropagate(base):
        def propagate(self, edge_index, **kwargs):
            return super().propagate(edge_index.flip(0), **kwargs)

    return OwnPropagate


@pytest.mark.parametrize("base", [unchanged, own_message, own_aggregate, own_update, own_propagate])
def test_subclasses(base, graph, device, kernel_calls):
    assert_agree(lambda make: make(base=base)(*graph), device)
    assert len(kernel_calls) == (base is unchanged)


def test_pyg_generates_its_propagate():
    assert TransformerConv(7, 8).propagate.__module__.endswith("pyg_TransformerConv_propagate")


def stack(make):
    layers = [(make(-1, 8), "x, edge_index -> x") for _ in range(2)]
    return geometric.nn.Sequential("x, edge_index", [layers[0], torch.nn.Tanh(), layers[1]])


@pytest.mark.parametrize("algorithm", ["GNNExplainer", "AttentionExplainer"])
def test_explainers(algorithm, graph, device, kernel_calls):
    options = {"epochs": 5} if algorithm == "GNNExplainer" else {}

    def use(make):
        model = stack(make).to(device)
        model(*graph)
        explainer = geometric.explain.Explainer(
            model,
            getattr(geometric.explain, algorithm)(**options), "model",
            {"mode": "regression", "task_level": "node", "return_type": "raw"}, edge_mask_type="object"
        )
        edge_mask = explainer(*graph, index=int(graph[1][1, 0])).edge_mask
        assert edge_mask[0] > 0
        kernel_calls.clear()
        after = model(*graph)
        assert len(kernel_calls) == 2 * isinstance(model[0], TransformerConv)
        return edge_mask, after

    assert_agree(use, device)


def test_a_subclass_takes_an_explainer_s_edge_mask(graph):
    x, edge_index = graph
    TransformerConv(7, 8)  # Its base class now has a generated `propagate`.
    layer = unchanged(TransformerConv)(7, 8).to(x.device)
    geometric.explain.algorithm.utils.set_masks(layer, x.new_zeros(20), edge_index, False)
    torch.testing.assert_close(layer(x, edge_index), layer.lin_skip(x))


class Wrapped(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, edge_index):
        return self.layer(x, edge_index)


@pytest.mark.parametrize("way", ["to_hetero", "to_hetero_with_bases", "HeteroConv"])
def test_heterogeneous_graphs(way, device, kernel_calls):
    x = {"a": torch.randn(4, 7, device=device), "b": torch.randn(3, 7, device=device)}
    edges = {
        ("a", "to", "b"): torch.tensor([[0, 3, 2], [1, 1, 2]], device=device),
        ("b", "to", "a"): torch.tensor([[0, 2], [3, 3]], device=device),
    }

    def use(make):
        if way == "HeteroConv":
            model = geometric.nn.HeteroConv({kind: make(-1, 8) for kind in edges})
        elif way == "to_hetero":
            model = geometric.nn.to_hetero(Wrapped(make((-1, -1), 8)), ([*x], [*edges]))
        else:  # PyG's hook takes the heads for the edges, so there must be as many.
            model = geometric.nn.to_hetero_with_bases(Wrapped(make(heads=5)), ([*x], [*edges]), 2)
        return model.to(device)(x, edges)

    assert_agree(use, device)
    assert len(kernel_calls) == (0 if way == "to_hetero_with_bases" else 2)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_runs_on_the_kernel(clone, graph, device, kernel_calls):
    layer = TransformerConv(7, 8).to(device)
    layer.explain = True
    layer.explain = None  # This leaves a bound method on the layer.
    assert torch.equal(clone(layer)(*graph), layer(*graph))
    assert len(kernel_calls) == 2


def test_autocast(graph, device, kernel_calls):
    theirs = Theirs(7, 8, root_weight=False).to(device)
    ours = TransformerConv(7, 8, root_weight=False).to(device)
    ours.load_state_dict(theirs.state_dict())
    with torch.autocast(device, torch.bfloat16):
        actual, dtype = ours(*graph), theirs(*graph).dtype
        q, k, v, mask = kernel_calls[0]
        assert torch.equal(actual, pyg.sparse_attention(q, k, v, mask).flatten(1).to(dtype))
    assert (q.dtype, actual.dtype) == (torch.bfloat16, dtype)


@pytest.mark.parametrize(
    ("is_mask", "fullgraph", "on_kernel"), [(True, True, True), (False, False, True), (False, True, False)]
)
def test_compiles(is_mask, fullgraph, on_kernel, graph, device):
    layer, (x, edge_index), code = TransformerConv(7, 8).to(device), graph, []
    edges = as_edges(edge_index, layer) if is_mask else edge_index
    torch.compiler.reset()
    watch = torch.compile(layer, fullgraph=fullgraph, backend=lambda g, _: code.append(g.code) or g)
    with torch.no_grad():
        torch.testing.assert_close(watch(x, edges), layer(x, edges))
    assert ("warploom.sparse_attention" in "".join(code)) == on_kernel
    if fullgraph:
        outs = (f(x.requires_grad_(), edges) for f in (traced(layer, device), layer))
        torch.testing.assert_close(*(torch.autograd.grad(out.sum(), x) for out in outs))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")
@pytest.mark.parametrize("record", [torch.jit.trace, lambda *a: torch.export.export(*a).module()])
def test_a_recorded_layer_follows_its_edges(record, graph, device):
    layer, (x, edge_index) = Wrapped(TransformerConv(7, 8)).to(device), graph
    other = edge_index.flip(0)
    torch.testing.assert_close(record(layer, graph)(x, other), layer(x, other))


@pytest.mark.parametrize("options", [{}, {"aggr": "max"}])
def test_a_mask_of_another_size_is_refused(options):
    mask = SparseMask.from_edge_index(torch.tensor([[0], [1]]), 3)
    with pytest.raises(InputError, match="expected shape"):
        TransformerConv(7, 8, **options)(torch.zeros(2, 7), mask)


def test_an_edge_out_of_range_is_refused():
    with pytest.raises(InputError, match=r"^edge_index: expected"):
        TransformerConv(7, 8)(torch.zeros(2, 7), torch.tensor([[0], [2]]))


def test_without_pyg_the_import_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_geometric", None)
    with pytest.raises(ImportError, match=r"needs torch_geometric.*warploom\[graphs\]"):
        runpy.run_path(pyg.__file__)
