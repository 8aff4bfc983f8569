import pytest

from gpu_catalog import GIB, MIB, Architecture, CatalogError, load_catalog, parse_bytes, parse_sold_size

OWN_CARD = """# Our lab's card
[lab-card]
name = "Lab Card Zéro"
aliases = ["the big one"]
architecture = "sm_86"
sold_as_gb = 20
capacity = "19.5GiB"
overhead = "300MiB"
capacity_evidence = "measured"
"""


@pytest.fixture
def own_file(tmp_path, monkeypatch):
    monkeypatch.setenv("GPU_CATALOG_FILE", str(tmp_path / "cards.toml"))
    return tmp_path / "cards.toml"


def test_every_card_is_plausible_and_is_found_by_each_of_its_names():
    catalog = load_catalog()
    assert len(list(catalog)) == 40
    for card in catalog:
        assert 0.49 <= card.capacity_bytes / GIB / card.sold_as_gb <= 1
        assert 100 * MIB <= card.overhead_bytes <= 2 * GIB
        assert all(catalog.find(name) is card for name in (card.id, card.name, *card.aliases))


@pytest.mark.parametrize(
    ("name", "card_id"),
    [
        ("Tesla V100-SXM2-32GB", "v100-32gb"),
        ("V100", "v100-16gb"),
        ("NVIDIA GeForce RTX 3090", "rtx3090"),
        ("NVIDIA H100 80GB HBM3", "h100-80gb"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA A100-SXM4-80GB", "a100-80gb"),
        ("NVIDIA TITAN V", "titan-v"),
        ("AMD Instinct MI300X", "mi300x"),
    ],
)
def test_names_as_drivers_print_them(name, card_id):
    assert load_catalog().find(name).id == card_id


def test_an_unknown_card_gets_near_names():
    with pytest.raises(CatalogError, match="Did you mean rtx3090"):
        load_catalog().find("rtx3099")


@pytest.mark.parametrize(
    ("name", "capability", "has_bf16"),
    [("sm_70", (7, 0), False), ("sm_120", (12, 0), True), ("gfx906", (9, 0), False), ("gfx1100", (11, 0), True)],
)
def test_architectures(name, capability, has_bf16):
    assert (Architecture(name).capability, "bf16" in Architecture(name).precisions) == (capability, has_bf16)


def test_sizes_as_sold_and_exact_sizes():
    assert [parse_sold_size(text) for text in ("16GB", "16G", "16go", "16", " 16 gb ")] == [16] * 5
    assert parse_sold_size("16GiB") is parse_sold_size("512MiB") is None
    assert [parse_bytes(text) for text in ("1.5GiB", "512 MB", "0")] == [3 * GIB // 2, 512 * MIB, 0]


@pytest.mark.parametrize("text", ["16XB", "", "-1GB", "1e9", "nan", "1,5GB", "5", "999999TB"])
def test_bad_sizes(text):
    with pytest.raises(CatalogError):
        parse_bytes(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_user_adds_a_card_however_the_file_is_saved(own_file, encoding, newline):
    own_file.write_text(OWN_CARD, encoding=encoding, newline=newline)
    card = load_catalog().find("The Big One")
    assert (card.name, card.capacity_bytes, card.overhead_bytes) == ("Lab Card Zéro", 39 * GIB // 2, 300 * MIB)
    assert (card.capacity_evidence, card.overhead_evidence) == ("measured", "assumed")
    assert load_catalog().sold_as(20) == [card]


def test_a_user_corrects_a_built_in_card(own_file):
    own_file.write_text('format = 1\n[v100-16gb]\ncapacity = "15GiB"\n')
    catalog = load_catalog()
    assert catalog.find("v100-16gb").capacity_bytes == 15 * GIB
    assert catalog.find("Tesla V100-SXM2-16GB") is catalog.find("v100-16gb")
    assert catalog.find("v100-16gb") in catalog.sold_as(16)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (OWN_CARD.replace("overhead =", "overhed ="), "unknown key 'overhed'; did you mean overhead"),
        (OWN_CARD.replace('"19.5GiB"', "19.5"), "capacity: 19.5 needs a unit"),
        (OWN_CARD.replace('"19.5GiB"', '"100MiB"'), "larger than the overhead"),
        (OWN_CARD.replace("sm_86", "Ampere"), "like sm_86"),
        ("[card]\nname = 'x'", "architecture and capacity must be given"),
        ("capacity = '1GiB'", "each card is a table"),
        ("[card\n", "not valid TOML.*line 1"),
        ("format = 2", "only format = 1"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("#" * 2 * MIB, "larger than the 1 MiB"),
    ],
    ids=range(10),
)
def test_a_broken_file_names_its_cause(own_file, text, message):
    own_file.write_text(text)
    with pytest.raises(CatalogError, match=f"cards.toml.*{message}"):
        load_catalog()


def test_a_file_that_was_asked_for_must_exist(own_file):
    with pytest.raises(CatalogError, match="Cannot read"):
        load_catalog()
