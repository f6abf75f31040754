def ok(response):
    """The body of a successful answer."""
    __tracebackhide__ = True
    assert response.is_success, response.text
    return response.json() if response.content else None


def refusal(response):
    return response.status_code, response.json().get("code")
