embank_add_test(keys calls.c dictionary.c groups.c index.c policy.c rig.c sequences.c twins.c)
embank_add_test(keys-allocation allocation.c rig.c LIBRARIES test-inject)
