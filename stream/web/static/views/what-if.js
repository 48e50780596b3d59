// The What if view: a simulation of the funnel with changed traffic, step rates and step speeds.

import { postJson } from "../api-client.js";
import { renderCard, renderField, renderMetrics, renderModelFlags, renderTableCard } from "../components.js";
import { h } from "../dom.js";
import { formatAmounts, formatCount, formatDuration, formatPercent, formatRange, formatSigned } from "../format.js";
import { defineNumberColumn, defineTextColumn } from "../table.js";
import { removeUrlParameters, updateUrlState } from "../url-state.js";

const SIMULATED_USER_COUNT = 100_000;
// The value of each of these URL parameters is a relative change in percent.
const SLIDER_PARAMETER = /^(rate\.|speed\.|traffic$)/;

export default {
  name: "what-if",
  title: "What if",
  subtitle: "What would improving a step be worth?",
  filters: ["funnel", "segment"],
  requiresServer: true,
  // The results should change only when a slider does.
  skipsAutoRefresh: true,

  loadData({ funnel, urlState, query }) {
    const readFactor = (parameter) => 1 + (Number(urlState[parameter]) || 0) / 100;
    const readStepFactors = (prefix) =>
      Object.fromEntries(
        listStepsAfterEntry(funnel)
          .map((step) => [step, readFactor(`${prefix}.${step}`)])
          .filter(([, factor]) => factor !== 1),
      );
    return postJson("simulate", {
      funnel: funnel.name,
      users: SIMULATED_USER_COUNT,
      where: Object.fromEntries(query.segment.map((filter) => filter.split(/=(.*)/s, 2))),
      rate_factors: readStepFactors("rate"),
      speeds: readStepFactors("speed"),
      traffic: readFactor("traffic"),
    });
  },

  render: (simulation, context) => [
    renderModelFlags(simulation.flags),
    renderSummary(simulation),
    renderSlidersCard(context),
    renderStepsCard(simulation),
  ],
};

const listStepsAfterEntry = (funnel) => [...new Set(funnel.steps.slice(1))];
const formatSliderValue = (value) => (Number(value) ? `${formatSigned(Number(value))}%` : "as now");
const formatPercentagePoints = (value) => `${(100 * value).toFixed(1)} pt`;

function formatDifference({ expected, low, high }, format) {
  const formatBound = (bound) => formatSigned(bound, format);
  return `${formatBound(expected)} (${formatRange(low, high, formatBound)})`;
}

function renderSlidersCard({ funnel, urlState }) {
  function renderSlider(parameter, label, min, max) {
    const value = Number(urlState[parameter]) || 0;
    const oninput = ({ target }) => {
      target.labels[0].querySelector(".slider-value").textContent = formatSliderValue(target.value);
    };
    const onchange = ({ target }) => updateUrlState({ [parameter]: Number(target.value) || "" });
    return renderField(
      [label, h("span.slider-value", {}, formatSliderValue(value))],
      h("input", { type: "range", min, max, step: 5, value, oninput, onchange }),
    );
  }
  const renderGroup = (title, ...sliders) => h("fieldset", {}, h("legend", {}, title), sliders);
  const resetSliders = () => removeUrlParameters((name) => SLIDER_PARAMETER.test(name));
  return renderCard(
    {
      title: "Changes",
      note: "Each is relative: +10% takes a rate of 50% to 55%.",
      action: h("button.secondary", { onclick: resetSliders }, "Reset"),
    },
    h(
      "div.sliders",
      {},
      renderGroup(funnel.steps[0], renderSlider("traffic", "Traffic", -50, 100)),
      listStepsAfterEntry(funnel).map((step) =>
        renderGroup(
          step,
          renderSlider(`rate.${step}`, "Rate", -50, 100),
          renderSlider(`speed.${step}`, "Speed", -50, 200),
        ),
      ),
    ),
  );
}

function renderSummary({ baseline, what_if: whatIf, difference }) {
  const result = whatIf ?? baseline;
  function formatNote(field, format, formatChange = format) {
    if (difference?.[field]) return formatDifference(difference[field], formatChange);
    return result[field] ? formatRange(result[field].low, result[field].high, format) : "nobody converts";
  }
  return renderMetrics(
    {
      label: `Conversions from ${formatCount(result.users)} entries`,
      value: formatCount(result.converted.expected),
      note: formatNote("converted", formatCount),
    },
    {
      label: "Conversion rate",
      value: formatPercent(result.conversion_rate.expected),
      note: formatNote("conversion_rate", formatPercent, formatPercentagePoints),
    },
    Object.keys(result.revenue).length > 0 && {
      label: "Revenue",
      value: formatAmounts(result.revenue, (interval) => formatCount(interval.expected)),
      note: difference
        ? formatAmounts(difference.revenue, (interval) => formatDifference(interval, formatCount))
        : formatAmounts(result.revenue, (interval) => formatRange(interval.low, interval.high)),
    },
    {
      label: "Mean time to convert",
      value: formatDuration(result.mean_time_to_convert_s?.expected),
      note: formatNote("mean_time_to_convert_s", formatDuration),
    },
  );
}

function renderStepsCard({ baseline, what_if: whatIf }) {
  const rows = baseline.steps.map((step, index) => ({
    name: step.name,
    baselineCount: step.expected,
    whatIfCount: (whatIf ?? baseline).steps[index].expected,
  }));
  const columns = [
    defineTextColumn("Step", (row) => row.name),
    defineNumberColumn("As now", (row) => row.baselineCount),
    defineNumberColumn("With the changes", (row) => row.whatIfCount),
    defineNumberColumn(
      "Difference",
      (row) => row.whatIfCount - row.baselineCount,
      (value) => (value ? h("b", { class: value > 0 ? "good" : "bad" }, formatSigned(value)) : "–"),
    ),
  ];
  const note = "Simulated people, drawn from the recent rates and waits. Ranges above are 90% intervals.";
  return renderTableCard({ title: "Reaching each step", note, table: { columns, rows } });
}
