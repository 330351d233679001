target_sources(embank PRIVATE bank.c delta.c forward.c gate.c ids.c lookup.c pages.c scratch.c table.c upload.c)
