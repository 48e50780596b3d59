# From raw page views to simulated users:  funnelstream recipe run examples/page_views/recipe.yaml
configs:
  data_dir: data
  transform_files: page_views.py

steps:
  - name: page-views
    description: Generate a synthetic export. To use your own, remove this step and put it in data/page_views.csv.
    transform: {name: make_page_views, people: 6000, seed: 7}
    out: page_views.csv
    checks:
      - function: {name: date_range, date_field: viewed_at, min: 2026-01-01}
      - function: {name: has_text_nas, max: 0}

  - name: states
    description: Map each URL's path to a signup state, and leave out the other pages.
    transform:
      name: map_events
      user: visitor
      time: viewed_at
      pages:
        /: session
        /signup: lead
        /plans/*/checkout: opportunity
        /welcome: complete
    in: page_views.csv
    out: events.parquet
    checks:
      - function: column_types
      - function: {name: count_missing_cols, columns: [user_id, timestamp, state], max: 0}

  - name: split
    description: One file for each state.
    type: 1fM
    transform: {name: split, by: state, values: &steps [session, lead, opportunity, complete]}
    in: events.parquet
    out: &states [session.parquet, lead.parquet, opportunity.parquet, complete.parquet]

  - name: transitions
    description: List each journey's transitions, with their step durations.
    type: Mf1
    transform: {name: transitions, steps: *steps, window: 30d}
    in: *states
    out: transitions.parquet

  - name: fit
    description: Fit each step's rate and the KDE of its duration, by device and weekday.
    transform: {name: fit_kde, steps: *steps, window: 30d, by: [device, weekday]}
    in: *states
    out: model.parquet

  - name: sample
    description: Sample step durations from each KDE.
    transform: {name: sample_kde, samples: 20000, seed: 1}
    in: model.parquet
    out: samples.parquet

  - name: plot
    description: Plot the samples against the population.
    transform: plot_waits
    in: [transitions.parquet, samples.parquet]
    out: waits.svg

  - name: simulate-mobile
    description: Simulate 1,000 mobile users for each weekday.
    transform: &run {name: simulate, users: 1000, each: weekday, where: {device: mobile}, seed: 100}
    in: model.parquet
    out: mobile.parquet

  - name: simulate-desktop
    description: Simulate desktop users in the same way.
    transform: {<<: *run, where: {device: desktop}, seed: 200}
    in: model.parquet
    out: desktop.parquet

  - name: simulate-tablet
    description: Simulate tablet users in the same way.
    transform: {<<: *run, where: {device: tablet}, seed: 300}
    in: model.parquet
    out: tablet.parquet

  - name: join
    description: Join the runs into one file, with a row for each simulated user.
    transform: concatenate
    in: [mobile.parquet, desktop.parquet, tablet.parquet]
    out: simulated_users.csv
    checks:
      - function: {name: count_uniques, id_name: [device, weekday], min: 21, max: 21}

checks:
  - function: {name: get_dim, min_rows: 1}
  - function: {name: count_uniques, id_name: user_id}
