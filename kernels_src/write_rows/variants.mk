# The write into caches whose rows have their own scales. Makefile.cubin defines `variant`.

$(foreach format,fp16 bf16,$(call variant,write_rows_$(format),write_rows/write.cu,FORMAT=$(format)))
