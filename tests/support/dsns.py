from urllib.parse import quote, urlencode

from psycopg.conninfo import conninfo_to_dict


def with_options(dsn, **options):
    """Return the DSN as a URL, with some of its parts replaced."""
    parts = conninfo_to_dict(dsn) | options
    database = quote(parts.pop("dbname", ""), safe="")
    return f"postgresql:///{database}?{urlencode(parts, quote_via=quote, safe='/')}"
