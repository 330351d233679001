embank_add_test(core
  reference_lookup.c reference_update.c rig.c
  scenario.c scenario_batch.c scenario_text.c
  trial.c trial_batch.c trial_deferred.c trial_gradient.c trial_tables.c
  test_differences.c test_forward.c test_grouping.c test_hot_tables.c test_layouts.c test_not_finite.c
  test_offsets.c test_random.c test_rounding.c test_streams.c test_update.c)
