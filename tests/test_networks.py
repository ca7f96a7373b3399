import pytest
import timm
import torch
import torch.nn.functional as F
from timm.layers import SEModule

from webvision_nb import UserError
from webvision_nb.core.gem import gem
from webvision_nb.core.networks import NETWORKS, SCALES, Architecture, Network
from webvision_nb.core.octave import OctaveBlock, OctaveConv


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("seresnext", 60_125_336),
        ("octresnet", 60_192_808),
        ("res2net", 61_275_248),
        ("seresnet", 66_821_848),
        ("resnet", 44_549_160),
        ("resnet_deep", 60_192_808),
        ("resnext", 44_177_704),
        ("densenet", 20_013_928),
    ],
)
def test_parameter_counts_at_full_size(name, published):
    with torch.device("meta"):
        backbone = NETWORKS[name](SCALES["paper"])
    assert count(backbone) + 1000 * (backbone.num_features + 1) == published


def test_networks_a_and_b_at_full_size_with_5000_classes():
    with torch.device("meta"):
        a, b = (Network(Architecture(name, "paper", 224), 5000) for name in ("seresnext", "seresnext5"))
        maps = [network.backbone.forward_features(torch.zeros(2, 3, 224, 224)).shape[-1] for network in (a, b)]
    assert count(a) == 60_125_336 + 4000 * 2049 and maps == [7, 4]
    assert [sum(isinstance(m, SEModule) for m in network.modules()) for network in (a, b)] == [3, 4]


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize(("scale", "size"), [("demo", 33), ("small", 75)])
def test_odd_sizes_train(name, scale, size):
    network = Network(Architecture(name, scale, size, exponent=1.6, stem_pool=size > 48), 7)
    logits = network(torch.randn(2, 3, size, size))
    logits.square().sum().backward()
    assert logits.shape == (2, 7) and all(p.grad.isfinite().all() for p in network.parameters())


@pytest.mark.parametrize("name", ["resnet18", "mobilenetv3_small_050", "convnext_atto", "vit_tiny_patch16_224"])
def test_a_timm_backbone_gives_timms_features(name):
    network, images = Network(Architecture(name, "demo", 64), 3).eval(), torch.randn(2, 3, 64, 64)
    theirs = timm.create_model(name, num_classes=0, **({"img_size": 64} if "vit" in name else {})).eval()
    theirs.load_state_dict(network.backbone.state_dict())
    assert torch.allclose(network.features(images), theirs(images)) and network.has_maps == ("vit" not in name)


def test_octave_identities():
    plain, images = OctaveConv(8, 16, 3, (0, 0)), torch.randn(1, 8, 9, 9)
    assert torch.equal(plain([images])[0], F.conv2d(images, plain.paths[0].weight, padding=1))
    layer = OctaveConv(8, 16, 3, (0.25, 0.25))
    assert count(layer) == count(plain)
    high, low, (hh, lh, hl, ll) = torch.randn(1, 6, 8, 8), torch.randn(1, 2, 4, 4), layer.paths
    expected = hh(high) + F.interpolate(lh(low), scale_factor=2), ll(low) + hl(F.avg_pool2d(high, 2))
    assert all(map(torch.allclose, layer([high, low]), expected))


def test_residual_branches_start_at_zero():
    maps = [torch.rand(2, 56, 4, 4), torch.rand(2, 8, 2, 2)]
    assert all(map(torch.equal, OctaveBlock(64, 16, (0.125, 0.125), 1)(maps), maps))
    images = torch.rand(2, 256, 4, 4)
    assert torch.equal(NETWORKS["seresnext"](SCALES["demo"]).layer3[1](images), images)


def test_gem_in_half_precision_and_at_its_limits():
    maps = torch.rand(2, 3, 5, 5) * 300
    assert torch.allclose(gem(maps.half(), 3).float(), maps.pow(3).mean((2, 3), keepdim=True) ** (1 / 3), rtol=2e-3)
    assert torch.allclose(gem(maps, 1), maps.mean((2, 3), keepdim=True))
    assert torch.allclose(gem(maps, 500), maps.amax((2, 3), keepdim=True), rtol=0.01)
    ours, formula = (maps.clone().requires_grad_() for _ in range(2))
    gem(ours, 3).sum().backward()
    (formula.pow(3).mean((2, 3)) ** (1 / 3)).sum().backward()
    assert torch.allclose(ours.grad, formula.grad, atol=1e-6)


def test_only_registered_names_are_built():
    with pytest.raises(UserError, match="Unknown model"):
        Network(Architecture("hf-hub:someone/something", "demo", 32), 2)


def test_a_failed_download_says_what_to_do(monkeypatch):
    def offline(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr(timm, "create_model", offline)
    with pytest.raises(UserError, match="no route.*HF_HOME.*from scratch"):
        Network(Architecture("resnet18", "demo", 32), 2, pretrained=True)
