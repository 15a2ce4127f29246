from vkpass.compat import shared


def test_a_shared_patch_lasts_until_its_last_block_ends():
    events = []

    @shared
    def patch():
        events.append("on")
        yield
        events.append("off")

    first, second = patch(), patch()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert events == ["on"]
    with patch():
        assert events == ["on", "off", "on"]
