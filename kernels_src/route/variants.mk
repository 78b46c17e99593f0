# The router of a mixture of experts. Makefile.cubin defines `variant`.

$(call variant,route_top_k,route/route.cu)
