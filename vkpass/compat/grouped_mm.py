"""The grouped matrix multiplication of mixture-of-experts layers."""

from vkpass.compat import private

grouped_mm = private("torch:_grouped_mm")
