// The axes of the mesh, with their traffic, their stages and the states' placements.

const dividingAxes = (mesh) => Object.keys(mesh).filter((axis) => mesh[axis] > 1);
const percent = (share) => `${(100 * share).toFixed(1)}%`;

function trafficTables({ traffic }) {
  return traffic.flatMap(({ axis, sent_bytes, causes }) => {
    const most = Math.max(1, causes[0]?.sent_bytes ?? 0);
    const amounts = { ">times": (row) => count(row.times), ">whole tensors": (row) => bytes(row.step_bytes), ">sent": (row) => bytes(row.sent_bytes) };
    return [
      heading(`Along the ${axis} axis, a device sends up to ${bytes(sent_bytes)} a step`),
      table(causes, { kind: (row) => row.kind, ...amounts, "": (row) => bar(row.sent_bytes / most), ...place }),
    ];
  });
}

function stageTable({ pipeline }) {
  if (!pipeline) return [];
  const sized = "idle_share" in pipeline;
  const work = { ">work": (row) => percent(row.work_share), "": (row) => bar(row.work_share), ">idle": (row) => percent(row.idle_share) };
  const columns = { ">stage": (row) => `${pipeline.stages.indexOf(row)}`, ">weights": (row) => bytes(row.weight_bytes), ...(sized ? work : {}), modules: (row) => row.modules.join(", ") };
  return [heading(sized ? `Stages, idle for an estimated ${percent(pipeline.idle_share)} of a step` : "Stages"), table(pipeline.stages, columns)];
}

function meshView(report) {
  const placements = Object.fromEntries(dividingAxes(report.mesh).map((axis) => [axis, (row) => row.placement[axis]]));
  const state = { name: (row) => row.names.join(" = "), kind: (row) => row.kind, shape: (row) => `[${row.shape.join(", ")}]` };
  return [
    heading("Axes"), table(Object.keys(report.mesh), { axis: (axis) => axis, ">ranks": (axis) => count(report.mesh[axis]) }),
    ...stageTable(report),
    ...trafficTables(report),
    heading("Notes"), table(report.notes, { note: (row) => row.text, ...place }),
    heading("Placements"), table(report.states, { ...state, ...placements }),
  ];
}
