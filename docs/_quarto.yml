# The site's look. `make site` adds the list of pages: see tests/make_site.py.
project:
  type: website
  resources: ["docs/results/*.csv"]

website:
  title: webvision_nb
  page-navigation: true
  sidebar:
    style: docked
    search: true
    collapse-level: 1

execute:
  enabled: false

format:
  html:
    # The pages are written for GitHub and Jupyter, so they are read by those rules.
    from: markdown+gfm_auto_identifiers+lists_without_preceding_blankline-citations-smart-implicit_figures
    theme: default
    toc: true
    fontsize: 15px
    code-overflow: wrap
    # The browser typesets the formulas, so the site needs no network.
    html-math-method: mathml
    html-table-processing: none
    tbl-colwidths: false
    grid:
      body-width: 1000px
    include-in-header:
      text: |
        <style>
        math[display="block"] { overflow-x: auto; padding: 0.5em 0; }
        math mrow:has(> mi[mathvariant="normal"]:first-child + mo:last-child) { padding-right: 0.17em; } /* after ln */
        table.dataframe { border: none; font-size: 0.85em; margin-bottom: 1em; }
        table.dataframe :is(th, td) { border-bottom: 1px solid #ddd; padding: 0.2em 0.7em; text-align: left; }
        </style>
